/* NVTX. It is header-only, so nothing can be interposed: each module that uses it loads the library
 * named in NVTX_INJECTION64_PATH, and lets it fill in tables of functions.
 *
 * A tool of the user's fills them first. We then take the entries for ranges and pass each call on.
 * The program gets that tool's own handles, since it hands them to entries that we leave alone.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "../common/variables.h"
#include "handles.h"
#include "kokkos_tool.h"
#include "nvtx.h"

typedef const void *(*get_export_table)(uint32_t);

struct callback_tables {
    size_t size;
    int (*get)(int module, function ***table, unsigned *count);
};

#define HAS_PAYLOADS 0xdfbd0009u

struct attributes {
    char before[16];
    uint32_t payload_type, payload_count;
    const struct payload *payloads;
    int32_t message_type;
    const void *message;
};

enum { CALLBACK_TABLES = 1, CORE = 1, DOMAINS = 5, ENTRIES = 16 };
enum { NARROW = 1, WIDE, REGISTERED };
enum { START_EX = 4, START_A, START_W, END_RANGE, PUSH_EX, PUSH_A, PUSH_W, POP };
enum { DOMAIN_START = 2, DOMAIN_END, DOMAIN_PUSH, DOMAIN_POP, REGISTER_A = 10, REGISTER_W, CREATE_A, CREATE_W };

static _Atomic function next_core[ENTRIES], next_domains[ENTRIES];
static struct handles strings;

/* UTF-8 whatever the locale. The caller frees it. */
static char *narrowed(const wchar_t *wide)
{
    char *text = wide ? malloc(4 * wcslen(wide) + 1) : NULL, *end = text;
    for (; text && *wide; wide++) {
        uint32_t code = (uint32_t)*wide & 0x1fffff;
        int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
        *end++ = (char)((more ? 0xff80 >> more : 0) | code >> 6 * more);
        while (more--)
            *end++ = (char)(0x80 | (code >> 6 * more & 0x3f));
    }
    if (text)
        *end = 0;
    return text;
}

const char *nvtx_registered_text(const void *handle) { return handle_get(&strings, (uintptr_t)handle, false); }

static struct label label_of(int type, const void *message)
{
    char *owned = type == WIDE ? narrowed(message) : NULL;
    if (type == REGISTERED)
        return (struct label){nvtx_registered_text(message), NULL};
    return (struct label){type == NARROW ? message : owned, owned};
}

static struct label label_in(const void *domain, const struct attributes *event)
{
    if (event && !event->message_type && event->payload_type == HAS_PAYLOADS)
        return label_in_payloads(domain, event->payloads, event->payload_count);
    return event ? label_of(event->message_type, event->message) : (struct label){0};
}

/* Kokkos's NVTX connector repeats what Kokkos has told us already, so its ranges are only passed on. */
int nvtx_push(const void *domain, struct label label)
{
    int level = from_kokkos() ? hpcenergy_hook_range_push(domain, label.text) : 0;
    free(label.owned);
    return level;
}

int nvtx_pop(const void *domain) { return from_kokkos() ? hpcenergy_hook_range_pop(domain) : 0; }

uint64_t nvtx_start(uint64_t id, struct label label)
{
    id = from_kokkos() ? hpcenergy_hook_range_start(id, label.text) : id;
    free(label.owned);
    return id;
}

#define RANGE_FUNCTIONS(suffix, SUFFIX, type, label)                                                   \
    static int push_##suffix(type given)                                                               \
    {                                                                                                  \
        int level = nvtx_push(NULL, label);                                                            \
        return NEXT(next_core, PUSH_##SUFFIX, int, (type), level, given);                              \
    }                                                                                                  \
    static uint64_t start_##suffix(type given)                                                         \
    {                                                                                                  \
        return nvtx_start(NEXT(next_core, START_##SUFFIX, uint64_t, (type), 0, given), label);         \
    }

RANGE_FUNCTIONS(ex, EX, const struct attributes *, label_in(NULL, given))
RANGE_FUNCTIONS(a, A, const char *, label_of(NARROW, given))
RANGE_FUNCTIONS(w, W, const wchar_t *, label_of(WIDE, given))

static int pop_default(void)
{
    int level = nvtx_pop(NULL);
    return NEXT(next_core, POP, int, (void), level, );
}

static void end_default(uint64_t id)
{
    hpcenergy_hook_range_stop(id);
    NEXT(next_core, END_RANGE, void, (uint64_t), (void)0, id);
}

static int push_in(const void *domain, const struct attributes *event)
{
    int level = nvtx_push(domain, label_in(domain, event));
    return NEXT(next_domains, DOMAIN_PUSH, int, (const void *, const void *), level, domain, event);
}

static int pop_in(const void *domain)
{
    int level = nvtx_pop(domain);
    return NEXT(next_domains, DOMAIN_POP, int, (const void *), level, domain);
}

static uint64_t start_in(const void *domain, const struct attributes *event)
{
    uint64_t id = NEXT(next_domains, DOMAIN_START, uint64_t, (const void *, const void *), 0, domain, event);
    return nvtx_start(id, label_in(domain, event));
}

static void end_in(const void *domain, uint64_t id)
{
    hpcenergy_hook_range_stop(id);
    NEXT(next_domains, DOMAIN_END, void, (const void *, uint64_t), (void)0, domain, id);
}

/* With no other tool, a text's handle is its hash: the same text is then the same handle, as NVTX
 * promises of domains, and registering it again takes no more memory. */
static const void *remember(struct handles *map, const void *handle, struct label label)
{
    uint64_t hash = 1;
    for (const char *at = label.text; at && *at; at++)
        hash = (hash ^ (unsigned char)*at) * UINT64_C(0x100000001b3) + 1;
    handle = handle ? handle : (const void *)(uintptr_t)(hash | 1);
    char *copy = map && label.text && !handle_get(map, (uintptr_t)handle, false) ? strdup(label.text) : NULL;
    if (copy && !handle_put(map, (uintptr_t)handle, copy))
        free(copy);
    free(label.owned);
    return handle;
}

#define TEXT_FUNCTIONS(suffix, SUFFIX, type)                                                           \
    static const void *register_##suffix(const void *domain, const void *text)                         \
    {                                                                                                  \
        const void *handle =                                                                           \
            NEXT(next_domains, REGISTER_##SUFFIX, const void *, (const void *, const void *), NULL, domain, text); \
        return remember(&strings, handle, label_of(type, text));                                       \
    }                                                                                                  \
    static const void *create_##suffix(const void *text)                                               \
    {                                                                                                  \
        const void *handle = NEXT(next_domains, CREATE_##SUFFIX, const void *, (const void *), NULL, text); \
        return next_domains[CREATE_##SUFFIX] ? handle : remember(NULL, NULL, label_of(type, text));    \
    }

TEXT_FUNCTIONS(a, A, NARROW)
TEXT_FUNCTIONS(w, W, WIDE)

static const function core[ENTRIES] = {
    [START_EX] = (function)start_ex, [START_A] = (function)start_a,       [START_W] = (function)start_w,
    [PUSH_EX] = (function)push_ex,   [PUSH_A] = (function)push_a,         [PUSH_W] = (function)push_w,
    [POP] = (function)pop_default,   [END_RANGE] = (function)end_default,
};
static const function in_domains[ENTRIES] = {
    [DOMAIN_START] = (function)start_in, [DOMAIN_END] = (function)end_in,     [DOMAIN_PUSH] = (function)push_in,
    [DOMAIN_POP] = (function)pop_in,     [REGISTER_A] = (function)register_a, [REGISTER_W] = (function)register_w,
    [CREATE_A] = (function)create_a,     [CREATE_W] = (function)create_w,
};

void *in_users_nvtx_tool(const char *name)
{
    const char *path = getenv(NEXT_NVTX_VARIABLE);
    void *library = path && *path ? dlopen(path, RTLD_LAZY) : NULL;
    return library && !dlsym(library, "hpcenergy_hook_push") ? dlsym(library, name) : NULL;
}

struct table {
    function **entries;
    unsigned count;
    function before[ENTRIES];
};

static void look_at(const struct callback_tables *tables, int module, struct table *table)
{
    if (!tables->get(module, &table->entries, &table->count))
        table->count = 0;
    for (unsigned id = 0; id < ENTRIES && id < table->count; id++)
        table->before[id] = table->entries[id] ? *table->entries[id] : NULL;
}

/* An entry that the user's tool has not changed is NVTX's own stub, which must not be called. */
static void take(const struct table *table, const function *ours, _Atomic function *next)
{
    for (unsigned id = 0; id < ENTRIES && id < table->count; id++) {
        if (!ours[id] || !table->entries[id])
            continue;
        if (*table->entries[id] != table->before[id])
            next[id] = *table->entries[id];
        *table->entries[id] = ours[id];
    }
}

EXPORT int InitializeInjectionNvtx2(get_export_table get)
{
    const struct callback_tables *tables = get(CALLBACK_TABLES);
    if (!tables || tables->size < sizeof *tables)
        return 0;
    struct table core_table, domain_table;
    look_at(tables, CORE, &core_table);
    look_at(tables, DOMAINS, &domain_table);
    int (*users)(get_export_table) = in_users_nvtx_tool("InitializeInjectionNvtx2");
    if (users)
        users(get);
    take(&core_table, core, next_core);
    take(&domain_table, in_domains, next_domains);
    return 1;
}
