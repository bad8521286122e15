/* Repeating a program's kernels to read their power: what the parts share. docs/replay.md has the method. */
#ifndef HPCENERGY_REPLAY_H
#define HPCENERGY_REPLAY_H

#include "../../common/replay_file.h"
#include "../gpu/gpu.h"
#include "driver.h"

#define SECOND (1000 * MILLISECOND)

/* plan.c: which kernels to replay. `plan` is NULL until this node is known to be the one that replays. */
extern struct replay_file *_Atomic plan;
bool take_lease(_Atomic int64_t *until_ns, int64_t length_ns);
void plan_add_gpu(const uint8_t uuid[16]);
void plan_add_call(const char *name, uint32_t blocks, uint32_t call_ns, bool is_in_graph);
/* True for the one caller that sees the plan become settled. */
bool plan_update(void);
bool plan_may_want(const char *name, uint32_t blocks);
struct work *plan_wanted(const char *name, uint32_t blocks, uint32_t call_ns);
void plan_close(struct work *work, enum work_state state);
uint32_t plan_still_wanted(void);

/* records.c */
#define NO_DEVICE UINT32_MAX
void await_record(uint32_t correlation);
const struct traced_call *awaited_record(void);
/* From now on this device's records are a replay's own. Those with so many blocks time it. */
void claim_records(uint32_t device, uint32_t blocks);
void tally_from(int64_t begin_ns);
uint32_t tallied_call_ns(void);

/* pause.c */
void keep_holding(void);

/* launch.c */
enum { MOST_FILLS = 4 };
struct fills {
    int count;
    struct {
        const char *name;
        struct fill_parameters parameters;
    } at[MOST_FILLS];
};
void note_fill(const struct api_call *api);
struct fills take_fills(void);
/* A launch's number of blocks, or 0 if it is not one that we can repeat. */
uint32_t repeatable_blocks(const struct api_call *api);
bool launch_again(const struct api_call *api, const struct fills *fills, int64_t calls);

/* checkpoint.c. Saving returns REPEATED if the replay may go ahead. */
bool load_checkpoint(void);
void note_registration(const struct api_call *api);
enum replay_outcome save_memory(struct checkpoint *checkpoint, void *context);
bool restore_memory(struct checkpoint *checkpoint);

/* repeat.c: one replay, in a thread of ours, so that the program's thread can tell if it hangs. */
struct stretch {
    int64_t begin_ns, end_ns;
    uint32_t calls, call_ns;
};

enum step { DRAINING, ABANDONED, DRAINED, REPEATING, FINISHED };

struct repeat {
    const struct api_call *api; /* valid only once the program's thread has waited for DRAINED */
    void *context;
    struct fills fills;
    _Atomic enum step step;
    _Atomic int64_t deadline_ns; /* of the next sign of life */
    uint32_t loop_ns;            /* how long such a call takes in the program */
    bool wants_rest;
    char progress[192]; /* said once the memory is saved */
    enum replay_outcome outcome;
    int stretch_count;
    struct stretch stretches[3];
};

/* Waits for the work on the launch's GPU. NULL if it goes on, for it may be waiting for the program. */
struct repeat *repeat_prepare(const struct api_call *api);
void repeat_cancel(struct repeat *repeat);
/* Returns once the memory is back, or the kernel has failed. The caller frees it, unless it has hung. */
enum replay_outcome repeat_run(struct repeat *repeat);

/* messages.c */
struct kernel_name {
    char text[101];
};
struct kernel_name name_for_people(const char *symbol, uint32_t path);
bool is_skipped(const char *symbol, uint32_t path);
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);

#endif
