/* Ranges as the lines of standard input say: "+LABEL" pushes one, "-" pops one, and "=LABEL" starts and ends one. */
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
#include <string.h>

int main(void)
{
    char line[4096];
    while (fgets(line, sizeof line, stdin)) {
        line[strcspn(line, "\n")] = 0;
        if (line[0] == '+')
            nvtxRangePushA(line + 1);
        else if (line[0] == '=')
            nvtxRangeEnd(nvtxRangeStartA(line + 1));
        else
            nvtxRangePop();
    }
    return 0;
}
