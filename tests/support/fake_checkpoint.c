/* Stands in for libcheckpoint.so, on top of fake_cuda.c. */
#include <stdlib.h>

#include "../../launch/hook/replay/driver.h"
#include "fake_cuda.h"

enum { INVALID_PARAMETER = 1 };

int cuptiCheckpointSave(struct checkpoint *checkpoint)
{
    if (checkpoint->size != sizeof *checkpoint || checkpoint->private_data || !checkpoint->context)
        return INVALID_PARAMETER;
    int *saved = checkpoint->private_data = malloc(sizeof *saved);
    *saved = fake_memory;
    return 0;
}

int cuptiCheckpointRestore(struct checkpoint *checkpoint)
{
    fake_memory = *(int *)checkpoint->private_data;
    return 0;
}

int cuptiCheckpointFree(struct checkpoint *checkpoint)
{
    free(checkpoint->private_data);
    return 0;
}
