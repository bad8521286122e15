/* Blocking MPI calls as regions.
 *
 * MPI_Init, MPI_Initialized, MPI_Get_version and MPI_Comm_rank are left alone on purpose:
 * programs look for those names to learn whether MPI is loaded.
 */
#include <stdio.h>
#include <time.h>

#include "interpose.h"

/* MPI_ERR_OTHER in MPICH, and an error in any MPI. */
enum { NO_SUCH_FUNCTION = 15 };

struct call {
    struct symbol symbol;
    const char *label; /* NULL for a call that is no region */
    bool is_last;
    /* For a large-count form: its plain form, and what call_with_small_counts needs. */
    struct symbol plain;
    const char *shape;
};

/* A Fortran binding may call the C one, and a collective may be built of other calls. */
static __thread bool inside;

static void note_time(const char *key)
{
    struct timespec now;
    char text[32];
    clock_gettime(CLOCK_MONOTONIC, &now);
    snprintf(text, sizeof text, "%lld%09ld", (long long)now.tv_sec, now.tv_nsec);
    hpcenergy_hook_note(key, text);
}

/* The first call that we see tells when MPI_Init had returned. */
static void note_ends(const struct call *call)
{
    static atomic_bool has_begun;
    if (!RELAXED(has_begun) && !atomic_exchange(&has_begun, true))
        note_time(call->label ? "mpi_first_call_ns" : "mpi_begin_ns");
    if (call->is_last)
        note_time("mpi_end_ns");
}

static int forward(struct call *call, word *arguments, const void *caller)
{
    void *target = find_next_cached(&call->symbol, caller);
    void *plain = !target && call->shape ? find_next_cached(&call->plain, caller) : NULL;
    if (!target && !plain)
        return NO_SUCH_FUNCTION;

    bool recorded = !inside && hpcenergy_hook_begin;
    if (recorded)
        note_ends(call);
    recorded &= call->label != NULL;
    if (recorded) {
        inside = true;
        note_world(caller);
        hpcenergy_hook_begin(MPI_CALL, call->label);
    }
    int status = target ? call_function(target, arguments) : call_with_small_counts(plain, call->shape, arguments, caller);
    if (recorded) {
        hpcenergy_hook_pop(CANNOT_FENCE);
        inside = false;
    }
    return status;
}

#define LIST0(type) type##_none
#define LIST1(type) type(a1)
#define LIST2(type) LIST1(type), type(a2)
#define LIST3(type) LIST2(type), type(a3)
#define LIST4(type) LIST3(type), type(a4)
#define LIST5(type) LIST4(type), type(a5)
#define LIST6(type) LIST5(type), type(a6)
#define LIST7(type) LIST6(type), type(a7)
#define LIST8(type) LIST7(type), type(a8)
#define LIST9(type) LIST8(type), type(a9)
#define LIST10(type) LIST9(type), type(a10)
#define LIST11(type) LIST10(type), type(a11)
#define LIST12(type) LIST11(type), type(a12)
#define LIST13(type) LIST12(type), type(a13)
#define PARAMETER(name) word name
#define PARAMETER_none void
#define ARGUMENT(name) name
#define ARGUMENT_none 0

#define WRAP(function, count, ...)                                         \
    EXPORT int function(LIST##count(PARAMETER))                            \
    {                                                                      \
        static struct call call = {.symbol.name = #function, __VA_ARGS__}; \
        word arguments[MOST_ARGUMENTS] = {LIST##count(ARGUMENT)};          \
        return forward(&call, arguments, __builtin_return_address(0));     \
    }

/* Fortran bindings may go straight to PMPI_*. They take one more argument, for the status. */
#define CALL(Name, lower, count, fortran_count)                \
    WRAP(MPI_##Name, count, .label = "MPI_" #Name)             \
    WRAP(mpi_##lower##_, fortran_count, .label = "MPI_" #Name) \
    WRAP(mpi_##lower##_f08_, fortran_count, .label = "MPI_" #Name)

#define LARGE(Name, lower, count, fortran_count, letters)                       \
    _Static_assert(sizeof letters == count + 1, "a letter for each argument"); \
    CALL(Name, lower, count, fortran_count)                                     \
    WRAP(MPI_##Name##_c, count, .label = "MPI_" #Name, .plain.name = "MPI_" #Name, .shape = letters)

LARGE(Send, send, 6, 7, ".n....")
LARGE(Ssend, ssend, 6, 7, ".n....")
LARGE(Rsend, rsend, 6, 7, ".n....")
LARGE(Recv, recv, 7, 8, ".n.....")
LARGE(Mrecv, mrecv, 5, 6, ".n...")
LARGE(Sendrecv, sendrecv, 12, 13, ".n....n.....")
LARGE(Sendrecv_replace, sendrecv_replace, 9, 10, ".n.......")

CALL(Probe, probe, 4, 5)
CALL(Mprobe, mprobe, 5, 6)
CALL(Wait, wait, 2, 3)
CALL(Waitall, waitall, 3, 4)
CALL(Waitany, waitany, 4, 5)
CALL(Waitsome, waitsome, 5, 6)
CALL(Win_fence, win_fence, 2, 3)
CALL(Win_wait, win_wait, 1, 2)

CALL(Barrier, barrier, 1, 2)
LARGE(Bcast, bcast, 5, 6, ".n...")
LARGE(Gather, gather, 8, 9, ".n..n...")
LARGE(Gatherv, gatherv, 9, 10, ".n..pp..c")
LARGE(Scatter, scatter, 8, 9, ".n..n...")
LARGE(Scatterv, scatterv, 9, 10, ".pp..n..c")
LARGE(Allgather, allgather, 7, 8, ".n..n..")
LARGE(Allgatherv, allgatherv, 8, 9, ".n..pp.c")
LARGE(Alltoall, alltoall, 7, 8, ".n..n..")
LARGE(Alltoallv, alltoallv, 9, 10, ".pp..pp.c")
LARGE(Alltoallw, alltoallw, 9, 10, ".pp..pp.c")
LARGE(Reduce, reduce, 7, 8, "..n....")
LARGE(Allreduce, allreduce, 6, 7, "..n...")
LARGE(Reduce_scatter, reduce_scatter, 6, 7, "..g..c")
LARGE(Reduce_scatter_block, reduce_scatter_block, 6, 7, "..n...")
LARGE(Scan, scan, 6, 7, "..n...")
LARGE(Exscan, exscan, 6, 7, "..n...")

LARGE(Neighbor_allgather, neighbor_allgather, 7, 8, ".n..n..")
LARGE(Neighbor_alltoall, neighbor_alltoall, 7, 8, ".n..n..")
/* The length of their arrays depends on the topology, so their large-count forms are left alone. */
CALL(Neighbor_allgatherv, neighbor_allgatherv, 8, 9)
CALL(Neighbor_alltoallv, neighbor_alltoallv, 9, 10)
CALL(Neighbor_alltoallw, neighbor_alltoallw, 9, 10)

/* Ranks that finish early wait here. */
WRAP(MPI_Finalize, 0, .label = "MPI_Finalize", .is_last = true)
WRAP(mpi_finalize_, 1, .label = "MPI_Finalize", .is_last = true)
WRAP(mpi_finalize_f08_, 1, .label = "MPI_Finalize", .is_last = true)

/* Programs ask this straight after MPI_Init. */
WRAP(MPI_Comm_size, 2, .label = NULL)
WRAP(mpi_comm_size_, 3, .label = NULL)
WRAP(mpi_comm_size_f08_, 3, .label = NULL)
