/* Finding a range's label in NVTX's payloads. A payload is a block of bytes, and a schema that the program has
 * registered says what lies where. The numbers and layouts are those of NVIDIA's nvToolsExtPayload.h. */
#include <stdlib.h>
#include <string.h>

#include "handles.h"
#include "nvtx.h"

struct payload {
    uint64_t schema;
    size_t size;
    const char *bytes;
};

struct entry {
    uint64_t flags, type;
    const char *name, *description;
    uint64_t length, offset;
    const void *unused[2];
};

struct schema_attributes {
    uint64_t fields;
    const char *name;
    uint64_t type, flags;
    const struct entry *entries;
    size_t entry_count, size, packing;
    uint64_t id;
};

struct enum_attributes {
    uint64_t fields;
    const void *unused[3];
    size_t size;
    uint64_t id;
};

enum { HAS_NAME = 1 << 1, HAS_ENTRIES = 3 << 4, HAS_SIZE = 1 << 6, HAS_PACKING = 1 << 7, HAS_ID = 1 << 8 };
enum { ENUM_HAS_SIZE = 1 << 4, ENUM_HAS_ID = 1 << 5 };
enum { STATIC_SCHEMA = 1, DYNAMIC_SCHEMA };
enum { POINTER = 1 << 1 | 1 << 8, RELATIVE = 3 << 2, ROLE = 3 << 10, MESSAGE = 1 << 10 };
enum { ARRAY = 7 << 4, FIXED_ARRAY = 1 << 4, ZERO_TERMINATED = 2 << 4 };
enum { TEXT = 75, UTF8_TEXT, UTF16_TEXT, UTF32_TEXT, REGISTERED_TEXT = 80, PLAIN_TYPES };

/* The bytes of each plain type, which are also its alignment. For a text, they are those of one letter. */
static const uint8_t plain_bytes[PLAIN_TYPES] = {
    [1] = 1,  1, 2, 2, 4, 4, 8, 8, 8, 8, 1, 1, 2, 2, 4, 4, 8, 8, 4, 8, 16, 8, 8, 4, 1, 2, 4,
    [32] = 1, 16, 16, [42] = 2, 4, 8, 16, [50] = 2, [52] = 4,
    [67] = 8, 4, 4, 8, 4, 8, 4, 8, [TEXT] = 1, 1, 2, 4, [REGISTERED_TEXT] = 8,
};

struct message {
    enum { NO_MESSAGE, IN_PLACE, POINTED_TO, REGISTERED } form;
    size_t offset, most_bytes;
};

/* Of a schema, an enumeration or one entry. A size of 0 is unknown, or differs between payloads. */
struct layout {
    size_t size, alignment;
    struct message message;
    char *name;
};

static struct handles layouts;

static uint64_t key_of(const void *domain, uint64_t id) { return (uintptr_t)domain * UINT64_C(0x9e3779b97f4a7c15) + id; }

static size_t aligned(size_t offset, size_t alignment) { return (offset + alignment - 1) / alignment * alignment; }

static struct layout lay_out_text(const struct entry *entry, bool is_static)
{
    uint64_t array = entry->flags & ARRAY;
    size_t letter = plain_bytes[entry->type], length = array <= FIXED_ARRAY ? entry->length : 0;
    bool is_bare = !array && !length, is_pointer = entry->flags & POINTER || (is_bare && is_static);
    struct layout layout = {.size = is_pointer ? sizeof(char *) : length * letter, .alignment = is_pointer ? sizeof(char *) : letter};
    bool has_end = length || array == ZERO_TERMINATED || (is_bare && is_pointer);
    if (letter == 1 && has_end)
        layout.message = (struct message){is_pointer ? POINTED_TO : IN_PLACE, 0, length ? length : SIZE_MAX};
    return layout;
}

static struct layout lay_out_entry(const void *domain, const struct entry *entry, bool is_static)
{
    uint64_t array = entry->flags & ARRAY;
    struct layout layout = {0};
    if (entry->flags & RELATIVE)
        return layout;
    if (entry->type >= TEXT && entry->type <= UTF32_TEXT) {
        layout = lay_out_text(entry, is_static);
    } else if (entry->flags & POINTER) {
        layout.size = layout.alignment = sizeof(void *);
    } else if (entry->type < PLAIN_TYPES) {
        layout.alignment = plain_bytes[entry->type];
        layout.size = layout.alignment * (!array ? 1 : array == FIXED_ARRAY ? entry->length : 0);
        layout.message.form = entry->type == REGISTERED_TEXT && !array ? REGISTERED : NO_MESSAGE;
    } else {
        /* A schema inside another brings its message along. */
        const struct layout *inner = handle_get(&layouts, key_of(domain, entry->type), false);
        layout = inner ? *inner : layout;
        layout.size *= !array ? 1 : array == FIXED_ARRAY ? entry->length : 0;
        layout.message.form = array ? NO_MESSAGE : layout.message.form;
        return layout;
    }
    if ((entry->flags & ROLE) != MESSAGE)
        layout.message.form = NO_MESSAGE;
    return layout;
}

/* An entry with no offset of its own follows the one before it, as in a C structure. */
static struct layout lay_out_schema(const void *domain, const struct schema_attributes *attributes)
{
    struct layout whole = {.alignment = 1};
    bool is_struct = attributes->type == STATIC_SCHEMA || attributes->type == DYNAMIC_SCHEMA;
    bool knows_end = is_struct, knows_alignment = true;
    size_t end = 0, packing = attributes->fields & HAS_PACKING ? attributes->packing : 0;
    size_t count = (attributes->fields & HAS_ENTRIES) == HAS_ENTRIES && attributes->entries ? attributes->entry_count : 0;
    for (size_t i = 0; i < count; i++) {
        const struct entry *entry = &attributes->entries[i];
        struct layout part = lay_out_entry(domain, entry, attributes->type != DYNAMIC_SCHEMA);
        size_t alignment = packing && packing < part.alignment ? packing : part.alignment;
        whole.alignment = alignment > whole.alignment ? alignment : whole.alignment;
        knows_alignment &= alignment > 0;
        knows_end = is_struct && alignment && (knows_end || entry->offset);
        if (!knows_end)
            continue;
        size_t offset = entry->offset ? entry->offset : aligned(end, alignment);
        if (part.message.form) {
            whole.message = part.message;
            whole.message.offset += offset;
        }
        end = offset + part.size;
        knows_end = part.size;
    }
    if (attributes->type != DYNAMIC_SCHEMA)
        whole.size = attributes->fields & HAS_SIZE ? attributes->size : knows_end ? aligned(end, whole.alignment) : 0;
    whole.alignment = knows_alignment ? whole.alignment : 0;
    return whole;
}

static uint64_t keep(const void *domain, uint64_t id, struct layout layout)
{
    /* NVTX leaves the ids from 2^32 on to the tool. */
    static _Atomic uint64_t next_id = UINT64_C(1) << 32;
    id = id ? id : next_id++;
    struct layout *kept = malloc(sizeof *kept);
    if (kept)
        *kept = layout;
    if (!kept || !handle_put(&layouts, key_of(domain, id), kept)) {
        free(layout.name);
        free(kept);
    }
    return id;
}

uint64_t add_schema(const void *domain, uint64_t id, const struct schema_attributes *attributes)
{
    if (!attributes)
        return id;
    struct layout layout = lay_out_schema(domain, attributes);
    layout.name = attributes->fields & HAS_NAME && attributes->name ? strdup(attributes->name) : NULL;
    return keep(domain, !id && attributes->fields & HAS_ID ? attributes->id : id, layout);
}

uint64_t add_enum(const void *domain, uint64_t id, const struct enum_attributes *attributes)
{
    if (!attributes)
        return id;
    size_t size = attributes->fields & ENUM_HAS_SIZE ? attributes->size : 0;
    struct layout layout = {.size = size, .alignment = size};
    return keep(domain, !id && attributes->fields & ENUM_HAS_ID ? attributes->id : id, layout);
}

static struct label read_message(const struct payload *payload, struct message message)
{
    size_t room = payload->bytes && payload->size > message.offset ? payload->size - message.offset : 0;
    const char *text;
    if (!message.form || room < (message.form == IN_PLACE ? 1 : sizeof text))
        return (struct label){0};
    text = payload->bytes + message.offset;
    if (message.form != IN_PLACE)
        memcpy(&text, payload->bytes + message.offset, sizeof text);
    if (message.form == REGISTERED)
        return (struct label){nvtx_registered_text(text), NULL};
    size_t most_bytes = message.form == IN_PLACE && room < message.most_bytes ? room : message.most_bytes;
    char *copy = text && most_bytes < SIZE_MAX ? strndup(text, most_bytes) : NULL;
    return (struct label){most_bytes < SIZE_MAX ? copy : text, copy};
}

/* The last message counts. With none, a payload that is only a text will do, or the name of a schema. */
struct label label_in_payloads(const void *domain, const struct payload *payloads, size_t count)
{
    const struct payload *only_text = NULL;
    const char *name = NULL;
    while (payloads && count--) {
        const struct payload *payload = &payloads[count];
        const struct layout *layout = handle_get(&layouts, key_of(domain, payload->schema), false);
        struct label label = layout ? read_message(payload, layout->message) : (struct label){0};
        if (label.text)
            return label;
        name = layout && layout->name ? layout->name : name;
        only_text = payload->schema == TEXT || payload->schema == UTF8_TEXT ? payload : only_text;
    }
    return only_text ? read_message(only_text, (struct message){IN_PLACE, 0, SIZE_MAX}) : (struct label){name, NULL};
}
