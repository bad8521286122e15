/* What the processes of one node share under --replay: which kernels matter, and whose turn it is.
 *
 * The shim of the first rank creates it, filled with zeros. So only that rank's node replays: ranks wait for
 * each other, and the pauses of many nodes would add up. Nothing here is ever stored.
 */
#ifndef HPCENERGY_REPLAY_FILE_H
#define HPCENERGY_REPLAY_FILE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define REPLAY_FILE "replay"

enum { MAX_WORKS = 4096, MAX_WANTED = 256, MAX_REPLAY_GPUS = 64 };

enum work_state { OPEN, REPLAYED, LEFT_OUT };

/* One kind of work: the calls of a kernel, or of a sort of copy, that have about one grid and one duration. */
struct work {
    uint64_t name; /* a hash, which is 0 in a free slot */
    uint32_t blocks, calls, first_epoch, last_epoch;
    float call_ns;
    float recent_ns; /* its time, in which earlier epochs count less */
    uint8_t state, tries;
};

struct replay_file {
    /* Locks that lapse, as their holder may be killed: one for `works`, and one that holds back all launches. */
    _Atomic int64_t locked_until_ns, held_until_ns;
    /* The time that the pauses have taken, when the last ended, and since when the next has been wanted. */
    _Atomic int64_t spent_ns, paused_ns, waiting_since_ns;
    int64_t epoch_began_ns; /* on a clock that stands still in pauses */
    uint32_t epoch, quiet_epochs;
    bool has_new_calls;
    float loop_ns; /* its recent time, with the works that are left out */
    _Atomic uint32_t replayed;
    _Atomic bool is_settled, is_over, has_shared_gpu, has_full_gpu, has_no_step;
    _Atomic int32_t exit_status; /* plus 1, once the program is to be ended */
    /* The works to replay, largest first. */
    _Atomic uint32_t wanted_count;
    uint16_t wanted[MAX_WANTED];
    struct {
        uint64_t id;
        int32_t pid;
    } gpus[MAX_REPLAY_GPUS];
    struct work works[MAX_WORKS];
};

#endif
