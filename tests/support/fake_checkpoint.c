/* Stands in for libcheckpoint.so, on top of fake_cuda.c. As the real one, it saves registered host memory too. */
#include <stdlib.h>

#include "../../launch/hook/replay/driver.h"
#include "fake_cuda.h"

enum { INVALID_PARAMETER = 1 };

struct saved {
    int memory, data, fading, word, *registered, registered_value;
};

int cuptiCheckpointSave(struct checkpoint *checkpoint)
{
    if (checkpoint->size != sizeof *checkpoint || checkpoint->private_data || !checkpoint->context)
        return INVALID_PARAMETER;
    fake_checkpoints++;
    struct saved *saved = checkpoint->private_data = malloc(sizeof *saved);
    *saved = (struct saved){fake_memory, fake_data, fake_fading, fake_word, fake_registered, fake_registered ? *fake_registered : 0};
    return 0;
}

int cuptiCheckpointRestore(struct checkpoint *checkpoint)
{
    const struct saved *saved = checkpoint->private_data;
    fake_memory = saved->memory;
    fake_data = saved->data;
    fake_fading = saved->fading;
    fake_word = fake_word_is_not_saved ? fake_word : saved->word;
    if (saved->registered)
        *saved->registered = saved->registered_value;
    return 0;
}

int cuptiCheckpointFree(struct checkpoint *checkpoint)
{
    free(checkpoint->private_data);
    return 0;
}
