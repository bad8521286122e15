/* What the parts that deal with NVTX share. */
#ifndef HPCENERGY_NVTX_H
#define HPCENERGY_NVTX_H

#include "hook.h"

typedef void (*function)(void);

/* Call the user's tool's entry, if it has one. */
#define NEXT(table, id, result, parameters, otherwise, ...)                                            \
    (table[id] ? ((result(*) parameters)table[id])(__VA_ARGS__) : (otherwise))

/* `owned` is freed by whoever takes the label. */
struct label {
    const char *text;
    char *owned;
};

/* nvtx.c. An id of 0 asks for a new one. */
int nvtx_push(const void *domain, struct label label);
int nvtx_pop(const void *domain);
uint64_t nvtx_start(uint64_t id, struct label label);
const char *nvtx_registered_text(const void *handle);
void *in_users_nvtx_tool(const char *name);

/* nvtx_schemas.c. An id of 0 asks for the one in the attributes, or else a new one. */
struct payload;
struct schema_attributes;
struct enum_attributes;
uint64_t add_schema(const void *domain, uint64_t id, const struct schema_attributes *attributes);
uint64_t add_enum(const void *domain, uint64_t id, const struct enum_attributes *attributes);
struct label label_in_payloads(const void *domain, const struct payload *payloads, size_t count);

#endif
