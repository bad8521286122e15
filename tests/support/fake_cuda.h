/* What the test libcuda.so.1 offers to programs, and to the test libcupti. */
#ifndef FAKE_CUDA_H
#define FAKE_CUDA_H

#include <stdbool.h>
#include <stdint.h>

/* Work is queued on a stream of a device, and a call returns at once. `kind` and `direction` are CUPTI's. */
int cuInit(unsigned flags);
int cuCtxSynchronize(void);
int cuCtxGetCurrent(void **context);
int fake_launch(const char *name, int device, int stream, double seconds);
int fake_transfer(int kind, int direction, int device, int stream, double seconds);

/* CUPTI's numbers for the calls that the driver reports. */
enum fake_call { LAUNCH = 307, COPY = 306, FILL = 216, BEGIN_CAPTURE = 539, END_CAPTURE = 496, INSTANTIATE = 643, REPLAY = 514, REGISTER = 379, MAKE_CONDITION = 722,
                 SET_KERNEL = 692, SET_NODE = 709, SET_ENABLED = 650, UPDATE = 696, FROM_POOL = 598, MANAGED = 371, MAP = 551, FREE_MEMORY = 245 };

struct fake_work {
    int kind, direction, device, stream;
    const char *name;
    int64_t length_ns, start_ns, grid_id;
    uint32_t correlation, graph, blocks;
    uint64_t address;
    bool is_disabled;
};

struct fake_tool {
    void (*call)(enum fake_call call, bool is_exit, uint32_t correlation, int result, const void *parameters, const char *symbol);
    void (*work)(const struct fake_work *work);
};

/* NULL detaches. */
void fake_attach(const struct fake_tool *tool);
int64_t fake_epoch_ns(void);

/* The GPU's memory: a count of the kernels that have run, what some of them pass on, and one word that the program
 * may allocate. And how often it has been saved, and whether that leaves the word out. */
extern _Atomic int fake_memory, fake_data, fake_fading, fake_word, fake_checkpoints, fake_word_is_not_saved;
/* Host memory that the program has registered, if any. */
extern int *_Atomic fake_registered;
/* Stands for the first copy of libcupti that has subscribed. No other copy ever can. */
extern const void *_Atomic fake_first_cupti;

#endif
