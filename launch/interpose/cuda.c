/* Two things that a CUDA program does and that the hook must know of: capturing a graph, during which it must
 * not wait for the GPU, and starting a profiler of its own, to which it must leave CUPTI. */
#include "interpose.h"

#pragma weak hpcenergy_hook_capture
#pragma weak hpcenergy_hook_leave_cupti

/* The same number in the runtime and in CUPTI. */
enum { UNKNOWN_ERROR = 999 };

#define PASS_ON_AROUND(function, before, after)                                                        \
    EXPORT int function(word a, word b, word c, word d, word e, word f)                                \
    {                                                                                                  \
        static struct symbol symbol = {.name = #function};                                             \
        void *real = find_next_cached(&symbol, __builtin_return_address(0));                           \
        before;                                                                                        \
        int result = real ? call_function(real, (word[MOST_ARGUMENTS]){a, b, c, d, e, f}) : UNKNOWN_ERROR; \
        after;                                                                                         \
        return result;                                                                                 \
    }

static void count_captures(int change)
{
    if (hpcenergy_hook_capture)
        hpcenergy_hook_capture(change);
}

static void leave_cupti(void)
{
    if (hpcenergy_hook_leave_cupti)
        hpcenergy_hook_leave_cupti();
}

#define BEGINS_CAPTURE(function) PASS_ON_AROUND(function, count_captures(1), count_captures(result ? -1 : 0))
#define ENDS_CAPTURE(function) PASS_ON_AROUND(function, (void)0, count_captures(-1))
#define TAKES_CUPTI(function) PASS_ON_AROUND(function, leave_cupti(), (void)0)

BEGINS_CAPTURE(cudaStreamBeginCapture)
BEGINS_CAPTURE(cudaStreamBeginCapture_ptsz)
BEGINS_CAPTURE(cudaStreamBeginCaptureToGraph)
BEGINS_CAPTURE(cudaStreamBeginCaptureToGraph_ptsz)
ENDS_CAPTURE(cudaStreamEndCapture)
ENDS_CAPTURE(cudaStreamEndCapture_ptsz)
TAKES_CUPTI(cuptiSubscribe)
TAKES_CUPTI(cuptiSubscribe_v2)
TAKES_CUPTI(cuptiActivityRegisterCallbacks)
TAKES_CUPTI(cuptiActivityRegisterTimestampCallback)
TAKES_CUPTI(cuptiActivitySetAttribute)
