/* CUPTI's records under --replay. Those of the program feed the plan, and those of a replay only time it. */
#include "replay.h"

/* The launch that may be replayed, once its record has come. */
static _Atomic uint32_t awaited_correlation;
static _Atomic bool has_arrived;
static struct traced_call awaited;

/* All work on this device is ours for now. */
static _Atomic uint32_t our_device = NO_DEVICE, our_blocks;
static _Atomic int64_t tally_begin_ns;
static _Atomic uint64_t tally_calls, tally_ns;
static const char *_Atomic transfer;
static _Atomic bool has_launched;

bool replay_takes_record(uint32_t device, const struct gpu_row *row, const char *symbol)
{
    if (device != RELAXED(our_device))
        return false;
    has_launched = true;
    if (row->blocks == our_blocks && row->begin_ns >= tally_begin_ns && row->end_ns > row->begin_ns) {
        tally_calls++;
        tally_ns += (uint64_t)(row->end_ns - row->begin_ns);
        transfer = row->kind == GPU_COPY ? symbol : NULL;
    }
    return true;
}

/* Some copies take a number too, so we cannot count how many we have used up. */
uint32_t without_repeats(uint32_t launch)
{
    static uint32_t latest, ours;
    if (RELAXED(has_launched) && atomic_exchange(&has_launched, false))
        ours = launch - latest - 1;
    return latest = launch - ours;
}

void replay_sees_call(uint32_t correlation, struct traced_call call)
{
    static uint64_t known_devices;
    uint8_t uuid[16];
    if (!plan || now_ns() - rank->begin_ns < rank->replay.after_ns)
        return;
    if (!(known_devices >> call.device & 1) && cuda_device_uuid((int)call.device, uuid))
        plan_add_gpu(uuid);
    known_devices |= UINT64_C(1) << call.device;
    plan_add_call(call);
    if (correlation == awaited_correlation && !has_arrived) {
        awaited = call;
        has_arrived = true;
    }
}

void await_record(uint32_t correlation)
{
    awaited_correlation = correlation;
    has_arrived = false;
}

const struct traced_call *awaited_record(void) { return flush_records() && has_arrived ? &awaited : NULL; }

void claim_records(uint32_t device)
{
    flush_records();
    our_device = device;
}

void tally_from(int64_t begin_ns, uint32_t blocks)
{
    tally_begin_ns = begin_ns;
    our_blocks = blocks;
    tally_calls = tally_ns = 0;
}

uint32_t tallied_call_ns(void)
{
    flush_records();
    uint64_t call_ns = tally_calls ? tally_ns / tally_calls : 0;
    return call_ns < UINT32_MAX ? (uint32_t)call_ns : UINT32_MAX;
}

const char *tallied_transfer(void) { return transfer; }
