/* Repeating a program's kernels to read their power: what the parts share. docs/replay.md has the method. */
#ifndef HPCENERGY_REPLAY_H
#define HPCENERGY_REPLAY_H

#include "../../common/replay_file.h"
#include "../gpu/gpu.h"
#include "driver.h"

#define SECOND (1000 * MILLISECOND)

/* operations.c: a kernel, a copy or a memset that we can launch again. */
extern struct replay_driver driver;
bool can_repeat(void);
bool can_keep(void);

enum { MOST_ATTRIBUTES = 8, MOST_FILLS = 4 };
struct kernel_launch {
    struct launch_shape shape;
    void *function, **arguments, **extra;
    unsigned attribute_count;
    struct launch_attribute attributes[MOST_ATTRIBUTES];
};

struct operation {
    enum node_type type;
    void *context; /* NULL if that is not known */
    void *stream;
    /* Of a kernel. */
    const char *symbol;
    uint64_t name;
    uint32_t blocks, path;
    union {
        struct kernel_launch kernel;
        struct copy_3d copy;
        struct fill_node fill; /* also the memory that a graph allocates or frees */
    };
    /* Of one that is kept. Its data are a kernel's arguments, or what a copy takes from the host. */
    _Atomic int users;
    size_t data_bytes;
    uint64_t *data, key;
};

struct sequence {
    struct operation **at;
    size_t count;
};

/* The operation points into the call's parameters. False if we cannot repeat such a call. */
bool read_call(const struct api_call *api, struct operation *operation);
/* A copy that outlasts the call, with so many bytes of its source if that is on the host. NULL if there can be none. */
struct operation *keep(const struct operation *operation, size_t source_bytes);
void let_go(struct operation *operation);
void let_go_of_all(struct sequence sequence);
bool launch_again(const struct operation *operation);
bool is_small_fill(const struct operation *operation);
enum place { ON_THE_HOST, ON_THIS_GPU, ELSEWHERE };
enum place place_of_address(uint64_t address);
enum place place_of_side(const struct side *side);
bool may_be_on_this_gpu(uint64_t word); /* of a kernel's arguments, which may be no address at all */
bool writes_to_this_gpu(const struct operation *operation);
struct copy_3d flat_copy(uint64_t to, uint64_t from, size_t bytes);
bool is_flat(const struct copy_3d *copy);
uint64_t address_of(const struct side *side);

/* graphs.c: the operations of the program's graphs. */
void note_graph_call(enum call call, const struct api_call *api);
/* Of the graph that this call launches. False if they are not all, but only those before a node that we cannot run. */
bool operations_of_graph(const struct api_call *api, struct sequence *sequence);

/* scratch.c: the operations get memory of ours for that of their allocations. They are cut short where there is none. */
struct scratch *give_scratch(struct sequence *operations);
void free_scratch(struct scratch *scratch);

/* tape.c: the program's latest operations. */
extern _Atomic bool is_taping;
int64_t keep_taping(void *context); /* returns for how long it has been on */
void stop_taping(void);
void clear_tape(void);
void tape_call(enum call call, const struct api_call *api);
struct sequence next_step(void); /* empty if it is not known at this moment */
bool is_awaited_moment(void);    /* at which it may be */

/* plan.c: which kernels to replay. `plan` is NULL until this node is known to be the one that replays. */
extern struct replay_file *_Atomic plan;
uint64_t hash(const void *data, size_t length);
bool take_lease(_Atomic int64_t *until_ns, int64_t length_ns);
void plan_add_gpu(const uint8_t uuid[16]);
void plan_add_call(struct traced_call call);
/* True for the one caller that sees the plan become settled. */
bool plan_update(void);
int64_t plan_time_left_ns(void);
/* Whether the operation may be of a kind that is wanted; or of one whose turn has come. */
bool plan_may_want(const struct operation *operation, bool must_be_due);
struct work *plan_wanted(struct traced_call call);
/* The largest kind that is wanted of these calls, and which is most like it. A call with no time is like any. */
struct work *plan_choose(const struct traced_call *calls, size_t count, size_t *chosen);
/* The part of the loop's time that is in wanted kernels which may be among these, or with NULL in any. */
float plan_wanted_part(const struct sequence *sequence);
void plan_close(struct work *work, enum work_state state);
uint32_t plan_still_wanted(void);
/* Where durations scatter, small kinds of work never stop turning up. So small a part is no reason to go on. */
#define TRIFLING 0.05f

/* records.c */
#define NO_DEVICE UINT32_MAX
void await_record(uint32_t correlation);
const struct traced_call *awaited_record(void);
/* From now on this device's records are a replay's own. */
void claim_records(uint32_t device);
/* Those with so many blocks time it. */
void tally_from(int64_t begin_ns, uint32_t blocks);
uint32_t tallied_call_ns(void);
const char *tallied_transfer(void);

/* checkpoint.c */
bool load_checkpoint(void);
void note_allocation(const struct api_call *api);
void note_free(const struct api_call *api);
/* What a copy of this GPU's memory would need of the host's, as it does not fit on the GPU. */
size_t host_bytes_needed(void);
int64_t time_to_save_ns(void); /* on the host */
/* Returns REPEATED if the replay may go ahead. */
enum replay_outcome save_memory(struct checkpoint *checkpoint, void *context);
bool restore_memory(struct checkpoint *checkpoint);
void free_checkpoint(struct checkpoint *checkpoint);
/* Why the last save gave NOT_SAVED, if that is because this kind of memory would not come back. */
extern const char *unsaved_kind;

/* host_memory.c: what this job may still take. `root` goes before every path. */
size_t free_host_bytes(const char *root);

/* repeat.c: one pause, in a thread of ours, so that the program's thread can tell if it hangs. */
struct stretch {
    int64_t begin_ns, end_ns;
    uint32_t calls, call_ns;
    enum stretch_role role;
};

enum step { DRAINING, ABANDONED, DRAINED, REPEATING, FINISHED };

struct repeat {
    void *context;
    _Atomic enum step step;
    _Atomic int64_t deadline_ns; /* of the next sign of life */
    _Atomic bool is_copying;
    /* With `work`, the last of the operations is its `call`, and has just run. Else the program is about to run them all. */
    struct sequence operations;
    struct work *work;
    int replays;
    struct checkpoint checkpoint;
    struct traced_call *calls; /* of the operations; one that we leave out has no symbol */
    /* The replay that is under way. */
    size_t place;
    struct traced_call call;
    int64_t begin_ns;
    uint32_t loop_ns; /* how long such a call takes in the program */
    enum replay_outcome outcome;
    int stretch_count;
    struct stretch stretches[3];
};

/* Waits for the work of a context. NULL if it goes on, for it may be waiting for the program. */
struct repeat *repeat_prepare(void *context);
void repeat_cancel(struct repeat *repeat);
/* Returns once the memory is back, or a kernel has failed, and all is stored. The caller frees it, unless the job must end. */
enum replay_outcome repeat_run(struct repeat *repeat);
bool must_save(const struct repeat *repeat);
void show_life(struct repeat *repeat);
/* Puts the memory as it is just after the operation that is being replayed. */
bool arrive(struct repeat *repeat);

/* pause.c: holding the node's other threads and ranks, and the pause itself. */
bool may_pause(void);
bool take_hold(void);
void keep_holding(void);
void release_hold(void);
bool other_threads_have_stopped(void);
struct repeat *come_to_rest(void *context);
int pause_for(struct repeat *repeat); /* returns the number of replays */

/* measure.c: repeat the operation. True if that was like the program's calls. */
bool measure(struct repeat *repeat);

/* renewal.c: the arrays of a kernel, and copies to go between its repeats. */
enum { MOST_ARRAYS = 32 };
struct arrays *watch_arrays(const struct operation *operation, uint32_t call_ns);
bool have_faded(struct arrays *arrays);
bool add_renewals(struct arrays *arrays); /* once the memory has been put back */
bool add_eviction(struct arrays *arrays);
size_t list_copies(struct arrays *arrays, void *stream, struct operation **copies);
void free_arrays(struct arrays *arrays);

/* messages.c */
struct kernel_name {
    char text[101];
};
struct kernel_name name_for_people(const char *symbol, uint32_t path);
bool is_skipped(const char *symbol, uint32_t path);
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);

#endif
