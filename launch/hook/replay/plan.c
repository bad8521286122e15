/* Which kernels to replay.
 *
 * Time is cut into epochs. Work that has come in two of them belongs to a loop, and the largest such works are
 * wanted until nearly all of the loop's recent time has been replayed. That is judged anew in every epoch, so a
 * later phase gets its turn too.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "replay.h"

#define EPOCH_NS (500 * MILLISECOND)
#define FADING 0.9f
/* More is wanted once less than the first share is replayed, and then up to the second. */
#define ENOUGH 0.97f
#define PLENTY 0.985f
#define LEAST_SHARE 0.002f
#define BUDGET_NS (55 * SECOND)
#define FULL_GPU_BUDGET_NS (110 * SECOND)
/* A wanted work waits this long for each larger one, which may not come again. */
#define PATIENCE_NS (100 * MILLISECOND)
/* One that keeps coming and is never caught is launched in some way that we cannot repeat. */
#define LONGEST_WAIT_NS (15 * SECOND)
#define LONGEST_CALL_NS (2 * SECOND)
/* Less than the turn that one process gets of a shared GPU. */
#define TURN_NS 1e6f

/* The plan is settled after so many epochs with no replay and only trifles wanted. They also give the loop's
 * undisturbed power. */
enum { QUIET_EPOCHS = 16, PROBES = 64, LEAST_CALLS = 3, MOST_TRIES = 2 };

struct replay_file *_Atomic plan;

bool take_lease(_Atomic int64_t *until_ns, int64_t length_ns)
{
    int64_t before_ns = *until_ns, time_ns = now_ns();
    return before_ns < time_ns && atomic_compare_exchange_strong(until_ns, &before_ns, time_ns + length_ns);
}

static void lock(void)
{
    while (!take_lease(&plan->locked_until_ns, SECOND))
        sleep_ns(MILLISECOND / 50);
}

static void unlock(void) { plan->locked_until_ns = 0; }

uint64_t hash(const void *data, size_t length)
{
    uint64_t sum = 0;
    for (const uint8_t *byte = data; length--; byte++)
        sum = (sum ^ *byte) * UINT64_C(0x100000001b3) + 1;
    return sum ? sum : 1;
}

static float distance(float first, float second) { return first > second ? first - second : second - first; }

/* Keep these in step with hpcenergy/analysis/replay.py. */
static bool is_same_grid(const struct work *work, uint64_t name, uint32_t blocks)
{
    return work->name == name && distance((float)blocks, (float)work->blocks) <= 0.12f * (float)work->blocks;
}

static bool is_same_time(const struct work *work, float call_ns) { return distance(call_ns, work->call_ns) <= 0.12f * work->call_ns + 500; }

static struct work *slot(uint64_t name, int probe) { return &plan->works[((name >> 32) + (uint64_t)probe) % MAX_WORKS]; }

static struct work *wanted_work(uint32_t place) { return &plan->works[plan->wanted[place % MAX_WANTED] % MAX_WORKS]; }

static struct work *find(uint64_t name, uint32_t blocks, float call_ns)
{
    struct work *nearest = NULL;
    for (int probe = 0; probe < PROBES && slot(name, probe)->name; probe++) {
        struct work *work = slot(name, probe);
        if (is_same_grid(work, name, blocks) && is_same_time(work, call_ns) &&
            (!nearest || distance(call_ns, work->call_ns) < distance(call_ns, nearest->call_ns)))
            nearest = work;
    }
    return nearest;
}

static bool is_just_after_a_pause(void) { return now_ns() - plan->paused_ns < SECOND; }

/* Then an H100 may run at a clock that is 13% lower, which makes no other kind of work. */
static struct work *find_even_if_slowed(uint64_t name, uint32_t blocks, float call_ns)
{
    struct work *work = find(name, blocks, call_ns);
    return work || !is_just_after_a_pause() ? work : find(name, blocks, 0.87f * call_ns);
}

/* A free slot, or else that of the smallest work that has stopped coming. */
static struct work *room_for(uint64_t name)
{
    struct work *least = NULL;
    for (int probe = 0; probe < PROBES; probe++) {
        struct work *work = slot(name, probe);
        if (!work->name)
            return work;
        if (work->state != REPLAYED && work->last_epoch + 2 < plan->epoch && (!least || work->recent_ns < least->recent_ns))
            least = work;
    }
    return least;
}

/* A kernel's clock runs on while another process has its turn, and that is no other kind of work. */
static struct work *find_interrupted(uint64_t name, uint32_t blocks, float call_ns)
{
    for (int probe = 0; plan->has_shared_gpu && probe < PROBES && slot(name, probe)->name; probe++)
        if (is_same_grid(slot(name, probe), name, blocks) && slot(name, probe)->call_ns < call_ns - TURN_NS)
            return slot(name, probe);
    return NULL;
}

void plan_add_gpu(const uint8_t uuid[16])
{
    uint64_t id = hash(uuid, 16);
    lock();
    int place = 0;
    while (place < MAX_REPLAY_GPUS - 1 && plan->gpus[place].id && plan->gpus[place].id != id)
        place++;
    if (plan->gpus[place].id == id && plan->gpus[place].pid != getpid())
        plan->has_shared_gpu = true;
    plan->gpus[place].id = id, plan->gpus[place].pid = getpid();
    unlock();
}

static uint64_t name_of(struct traced_call call) { return hash(call.symbol, strlen(call.symbol)); }

void plan_add_call(struct traced_call call)
{
    uint64_t name = name_of(call);
    uint32_t blocks = call.blocks, length_ns = call.call_ns;
    if (length_ns > LONGEST_CALL_NS)
        return;
    lock();
    struct work *work = find_interrupted(name, blocks, (float)length_ns);
    float call_ns = work ? work->call_ns : (float)length_ns;
    if (!work && !(work = find_even_if_slowed(name, blocks, call_ns)) && (work = room_for(name)))
        *work = (struct work){.name = name, .blocks = blocks, .first_epoch = plan->epoch};
    if (work) {
        work->calls += work->calls < 1000;
        if (work->calls == 1 || !is_just_after_a_pause())
            work->call_ns += (call_ns - work->call_ns) / (float)work->calls;
        work->recent_ns += call_ns;
        work->last_epoch = plan->epoch;
        plan->has_new_calls = true;
    }
    unlock();
}

static int larger_first(const void *first, const void *second)
{
    float one = plan->works[*(const uint16_t *)first].recent_ns, other = plan->works[*(const uint16_t *)second].recent_ns;
    return (one < other) - (one > other);
}

int64_t plan_time_left_ns(void) { return (plan->has_full_gpu ? FULL_GPU_BUDGET_NS : BUDGET_NS) - plan->spent_ns; }

/* Returns whether there is a loop, of which only trifles are still wanted. */
static bool choose(void)
{
    static uint16_t open[MAX_WORKS];
    uint32_t count = 0, wanted = 0;
    float loop_ns = 0, whole_ns = 0, replayed_ns = 0, wanted_ns = 0;
    bool has_loop = false;
    for (uint16_t number = 0; number < MAX_WORKS; number++) {
        struct work *work = &plan->works[number];
        bool recurs = work->calls >= LEAST_CALLS && work->last_epoch > work->first_epoch;
        has_loop |= recurs;
        work->recent_ns *= FADING;
        loop_ns += recurs ? work->recent_ns : 0;
        whole_ns += recurs && work->state != LEFT_OUT ? work->recent_ns : 0;
        replayed_ns += work->state == REPLAYED ? work->recent_ns : 0;
        if (recurs && work->state == OPEN)
            open[count++] = number;
    }
    qsort(open, count, sizeof *open, larger_first);
    bool wants_more = replayed_ns < (plan->wanted_count ? PLENTY : ENOUGH) * whole_ns && plan_time_left_ns() > 0 && !plan->is_over;
    for (; wants_more && wanted < count && wanted < MAX_WANTED && replayed_ns + wanted_ns < PLENTY * whole_ns; wanted++) {
        if (plan->works[open[wanted]].recent_ns < LEAST_SHARE * whole_ns)
            break;
        plan->wanted[wanted] = open[wanted];
        wanted_ns += plan->works[open[wanted]].recent_ns;
    }
    if (!plan->wanted_count)
        plan->waiting_since_ns = now_ns();
    plan->loop_ns = loop_ns;
    plan->wanted_count = wanted;
    return has_loop && wanted_ns <= TRIFLING * whole_ns;
}

static void leave_out_the_uncaught(void)
{
    if (now_ns() - plan->waiting_since_ns < LONGEST_WAIT_NS)
        return;
    for (uint32_t i = 0; i < plan->wanted_count; i++)
        if (wanted_work(i)->state == OPEN && wanted_work(i)->last_epoch == plan->epoch && ++wanted_work(i)->tries > MOST_TRIES)
            wanted_work(i)->state = LEFT_OUT;
}

bool plan_update(void)
{
    int64_t time_ns = now_ns() - plan->spent_ns;
    if (plan->held_until_ns > now_ns())
        return false;
    lock();
    bool was_settled = plan->is_settled;
    if (!plan->epoch_began_ns)
        plan->epoch_began_ns = time_ns;
    if (plan->has_new_calls && time_ns - plan->epoch_began_ns >= EPOCH_NS) {
        leave_out_the_uncaught();
        bool has_paused = now_ns() - plan->paused_ns < EPOCH_NS;
        plan->quiet_epochs = choose() ? plan->quiet_epochs + !has_paused : 0;
        plan->is_settled = plan->quiet_epochs >= QUIET_EPOCHS;
        plan->epoch++;
        plan->epoch_began_ns = time_ns;
        plan->has_new_calls = false;
    }
    bool has_settled = plan->is_settled && !was_settled;
    unlock();
    return has_settled;
}

/* Only its record tells which way a copy goes, so its name is 0. */
static bool may_be_of(const struct work *work, uint64_t name, uint32_t blocks) { return is_same_grid(work, name ?: work->name, blocks); }

/* Whose turn has come? The largest works that are still open and have come lately, and more of them as the wait goes on. */
static bool is_wanted(uint64_t name, uint32_t blocks, const struct work *only, bool must_be_due)
{
    int64_t places = must_be_due ? 1 + (now_ns() - plan->waiting_since_ns) / PATIENCE_NS : MAX_WANTED;
    for (uint32_t i = 0; i < plan->wanted_count && places > 0 && plan_time_left_ns() > 0; i++) {
        const struct work *work = wanted_work(i);
        if (work->state == OPEN && may_be_of(work, name, blocks) && (!only || work == only))
            return true;
        places -= work->state == OPEN && work->last_epoch + 2 >= plan->epoch;
    }
    return false;
}

bool plan_may_want(const struct operation *operation, bool must_be_due) { return is_wanted(operation->name, operation->blocks, NULL, must_be_due); }

struct work *plan_wanted(struct traced_call call)
{
    uint64_t name = name_of(call);
    lock();
    struct work *work = find_even_if_slowed(name, call.blocks, (float)call.call_ns);
    work = work && is_wanted(name, call.blocks, work, true) ? work : NULL;
    unlock();
    return work;
}

/* Alone, a call may take another time than beside others. Then it is of the nearest kind, and its replay says so. */
static bool is_kind_of(const struct work *work, struct traced_call call)
{
    float apart = distance((float)call.call_ns, work->call_ns);
    for (int probe = 0; call.call_ns && apart > 0.15f * work->call_ns + 500 && probe < PROBES && slot(work->name, probe)->name; probe++) {
        const struct work *other = slot(work->name, probe);
        if (is_same_grid(other, work->name, call.blocks) && other->recent_ns > LEAST_SHARE * work->recent_ns && other->calls >= LEAST_CALLS &&
            distance((float)call.call_ns, other->call_ns) < apart)
            return false;
    }
    return true;
}

struct work *plan_choose(const struct traced_call *calls, size_t count, size_t *chosen)
{
    for (uint32_t i = 0; i < plan->wanted_count && !plan->is_over; i++) {
        struct work *work = wanted_work(i);
        float least = 0;
        *chosen = count;
        for (size_t place = 0; work->state == OPEN && place < count; place++) {
            struct traced_call call = calls[place];
            float apart = distance((float)call.call_ns, work->call_ns);
            if (call.symbol && (*chosen == count || apart < least) && is_same_grid(work, work->name, call.blocks) &&
                name_of(call) == work->name && is_kind_of(work, call))
                *chosen = place, least = apart;
        }
        if (*chosen < count)
            return work;
    }
    return NULL;
}

float plan_wanted_part(const struct sequence *sequence)
{
    float wanted_ns = 0;
    for (uint32_t i = 0; i < plan->wanted_count; i++) {
        const struct work *work = wanted_work(i);
        bool is_among = !sequence;
        for (size_t place = 0; !is_among && place < sequence->count; place++)
            is_among = is_same_grid(work, sequence->at[place]->name, sequence->at[place]->blocks);
        wanted_ns += work->state == OPEN && work->blocks && is_among ? work->recent_ns : 0;
    }
    return wanted_ns / (plan->loop_ns + 1);
}

uint32_t plan_still_wanted(void)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < plan->wanted_count; i++)
        count += wanted_work(i)->state == OPEN;
    return count;
}

/* OPEN stands for a try that failed, as another call may do better. */
void plan_close(struct work *work, enum work_state state)
{
    lock();
    work->state = (uint8_t)(state == OPEN && ++work->tries >= MOST_TRIES ? LEFT_OUT : state);
    plan->replayed += state == REPLAYED;
    plan->paused_ns = plan->waiting_since_ns = now_ns();
    unlock();
}
