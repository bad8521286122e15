/* A program that starts a profiler of its own gets CUPTI from the hook. */
#include "interpose.h"

#pragma weak hpcenergy_hook_leave_cupti

#define TAKES_CUPTI(function)                                                                          \
    EXPORT int function(word a, word b, word c, word d, word e, word f)                                \
    {                                                                                                  \
        static struct symbol symbol = {.name = #function};                                             \
        void *real = find_next_cached(&symbol, __builtin_return_address(0));                           \
        if (hpcenergy_hook_leave_cupti)                                                                \
            hpcenergy_hook_leave_cupti();                                                              \
        return real ? call_function(real, (word[MOST_ARGUMENTS]){a, b, c, d, e, f}) : UNKNOWN_CUDA_ERROR; \
    }

TAKES_CUPTI(cuptiSubscribe)
TAKES_CUPTI(cuptiSubscribe_v2)
TAKES_CUPTI(cuptiActivityRegisterCallbacks)
TAKES_CUPTI(cuptiActivityRegisterTimestampCallback)
TAKES_CUPTI(cuptiActivitySetAttribute)
