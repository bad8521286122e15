/* The ranges of NVTX's payload extension. It has a table of its own, which is shared with the user's tool in
 * the same way as those in nvtx.c. */
#include <string.h>

#include "nvtx.h"

struct module {
    uint16_t nvtx_version, size, id, compatibility;
    size_t segment_count;
    struct segment {
        size_t id, slot_count;
        function *slots;
    } *segments;
};

/* The versions of the extension whose structures we know. */
enum { PAYLOADS = 2, OLDEST = 0x0103, NEWEST = 0x01ff };
enum { REGISTER_SCHEMA, REGISTER_ENUM, PUSH = 3, POP, START, END_RANGE, SLOTS };
/* A slot with no function holds 0, or this. */
enum { DISABLED = 1 };

static _Atomic function next[SLOTS];

static uint64_t register_schema(const void *domain, const struct schema_attributes *attributes)
{
    uint64_t id = NEXT(next, REGISTER_SCHEMA, uint64_t, (const void *, const void *), 0, domain, attributes);
    return id || !next[REGISTER_SCHEMA] ? add_schema(domain, id, attributes) : 0;
}

static uint64_t register_enum(const void *domain, const struct enum_attributes *attributes)
{
    uint64_t id = NEXT(next, REGISTER_ENUM, uint64_t, (const void *, const void *), 0, domain, attributes);
    return id || !next[REGISTER_ENUM] ? add_enum(domain, id, attributes) : 0;
}

static int push(const void *domain, const struct payload *payloads, size_t count)
{
    int level = nvtx_push(domain, label_in_payloads(domain, payloads, count));
    return NEXT(next, PUSH, int, (const void *, const void *, size_t), level, domain, payloads, count);
}

static int pop(const void *domain, const struct payload *payloads, size_t count)
{
    int level = nvtx_pop(domain);
    return NEXT(next, POP, int, (const void *, const void *, size_t), level, domain, payloads, count);
}

static uint64_t start(const void *domain, const struct payload *payloads, size_t count)
{
    uint64_t id = NEXT(next, START, uint64_t, (const void *, const void *, size_t), 0, domain, payloads, count);
    return nvtx_start(id, label_in_payloads(domain, payloads, count));
}

static void end(const void *domain, uint64_t id, const struct payload *payloads, size_t count)
{
    hpcenergy_hook_range_stop(id);
    NEXT(next, END_RANGE, void, (const void *, uint64_t, const void *, size_t), (void)0, domain, id, payloads, count);
}

static const function ours[SLOTS] = {
    [REGISTER_SCHEMA] = (function)register_schema, [PUSH] = (function)push,   [POP] = (function)pop,
    [REGISTER_ENUM] = (function)register_enum,     [START] = (function)start, [END_RANGE] = (function)end,
};

static bool is_for_payloads(const struct module *module)
{
    return module->id == PAYLOADS && module->compatibility >= OLDEST && module->compatibility <= NEWEST &&
           module->segment_count && module->segments->slot_count >= SLOTS;
}

/* Counters and the other extensions are the user's tool's alone. */
EXPORT int InitializeInjectionNvtxExtension(struct module *module)
{
    int (*users)(struct module *) = in_users_nvtx_tool("InitializeInjectionNvtxExtension");
    int result = users ? users(module) : 1;
    if (!is_for_payloads(module))
        return result;
    function *slots = module->segments->slots;
    /* NVTX would call nothing of a tool that has failed. */
    if (!result)
        memset(slots, 0, module->segments->slot_count * sizeof *slots);
    for (int id = 0; id < SLOTS; id++) {
        if (ours[id] && (uintptr_t)slots[id] > DISABLED)
            next[id] = slots[id];
        slots[id] = ours[id] ? ours[id] : slots[id];
    }
    return 1;
}
