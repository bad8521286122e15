/* Ranges whose labels are in NVTX payloads, laid out in every way that hpcenergy reads. */
#include <nvtx3/nvToolsExtPayload.h>
#include <stddef.h>

#define MESSAGE NVTX_PAYLOAD_ENTRY_FLAG_EVENT_MESSAGE
#define FIELD(name) NVTX_PAYLOAD_SCHEMA_ATTR_FIELD_##name
#define TYPE(name) NVTX_PAYLOAD_ENTRY_TYPE_##name
#define ENTRIES(...)                                                                                   \
    .entries = (nvtxPayloadSchemaEntry_t[]){__VA_ARGS__},                                              \
    .numEntries = sizeof((nvtxPayloadSchemaEntry_t[]){__VA_ARGS__}) / sizeof(nvtxPayloadSchemaEntry_t)
#define SCHEMA(domain, ...) schema(domain, (nvtxPayloadSchemaAttr_t){__VA_ARGS__})
#define PAYLOAD(id, data) (&(nvtxPayloadData_t){id, sizeof data, &data})

enum { FIXED_ID = NVTX_PAYLOAD_SCHEMA_ID_STATIC_START };

static nvtxDomainHandle_t mine;

static uint64_t schema(nvtxDomainHandle_t domain, nvtxPayloadSchemaAttr_t attributes)
{
    attributes.type = attributes.type ? attributes.type : NVTX_PAYLOAD_SCHEMA_TYPE_STATIC;
    attributes.fieldMask = FIELD(TYPE) | FIELD(ENTRIES) | FIELD(NUM_ENTRIES) | (attributes.name ? FIELD(NAME) : 0) |
                           (attributes.packAlign ? FIELD(ALIGNMENT) : 0) | (attributes.schemaId ? FIELD(SCHEMA_ID) : 0);
    return nvtxPayloadSchemaRegister(domain, &attributes);
}

static void range(nvtxDomainHandle_t domain, const nvtxPayloadData_t *payload)
{
    nvtxRangePushPayload(domain, payload, 1);
    nvtxRangePopPayload(domain, NULL, 0);
}

static void layouts(void)
{
    struct __attribute__((packed)) {
        char flag;
        double value;
        char label[6], after;
    } packed = {1, 2, {'p', 'a', 'c', 'k', 'e', 'd'}, '!'};
    uint64_t id = SCHEMA(mine, .packAlign = 1, ENTRIES({.type = TYPE(CHAR)}, {.type = TYPE(DOUBLE)},
                         {.flags = MESSAGE, .type = TYPE(CSTRING), .arrayOrUnionDetail = 6}));
    range(mine, PAYLOAD(id, packed));

    nvtxPayloadEnumAttr_t colours = {.fieldMask = NVTX_PAYLOAD_ENUM_ATTR_FIELD_SIZE, .sizeOfEnum = sizeof(int)};
    uint64_t inner = SCHEMA(mine, ENTRIES({.type = TYPE(DOUBLE)}, {.type = TYPE(CHAR)}));
    struct {
        int colour;
        struct {
            double value;
            char flag;
        } inner;
        short sizes[5];
        nvtxStringHandle_t label;
    } nested = {.label = nvtxDomainRegisterStringA(mine, "registered")};
    id = SCHEMA(mine, ENTRIES({.type = nvtxPayloadEnumRegister(mine, &colours)}, {.type = inner},
                {.flags = NVTX_PAYLOAD_ENTRY_FLAG_ARRAY_FIXED_SIZE, .type = TYPE(SHORT), .arrayOrUnionDetail = 5},
                {.flags = MESSAGE, .type = TYPE(NVTX_REGISTERED_STRING_HANDLE)}));
    range(mine, PAYLOAD(id, nested));

    /* One fixed id means two things in two domains. */
    const char *two[] = {"first", "second"};
    SCHEMA(mine, .schemaId = FIXED_ID, ENTRIES({.flags = MESSAGE, .type = TYPE(CSTRING), .offset = sizeof *two}));
    SCHEMA(NULL, .schemaId = FIXED_ID, ENTRIES({.flags = MESSAGE, .type = TYPE(CSTRING)}));
    range(mine, PAYLOAD(FIXED_ID, two));
    range(NULL, PAYLOAD(FIXED_ID, two));

    const uint64_t ended = NVTX_PAYLOAD_ENTRY_FLAG_ARRAY_ZERO_TERMINATED;
    id = SCHEMA(mine, .type = NVTX_PAYLOAD_SCHEMA_TYPE_DYNAMIC, ENTRIES({.flags = MESSAGE | ended, .type = TYPE(CSTRING)}));
    range(mine, PAYLOAD(id, "in place"));
    range(mine, &(nvtxPayloadData_t){TYPE(CSTRING), 4, "text and more"});

    /* A message whose place varies, and one that lies past the payload's end, are not read. */
    id = SCHEMA(mine, .name = "schema", .type = NVTX_PAYLOAD_SCHEMA_TYPE_DYNAMIC,
                ENTRIES({.flags = ended, .type = TYPE(CSTRING)},
                        {.flags = MESSAGE | NVTX_PAYLOAD_ENTRY_FLAG_POINTER, .type = TYPE(CSTRING)}));
    range(mine, PAYLOAD(id, "these letters are no address"));
    range(mine, PAYLOAD(FIXED_ID, two[0]));
}

int main(void)
{
    mine = nvtxDomainCreateA("mine");
    struct {
        int step;
        const char *label;
    } data = {7, "outer"};
    uint64_t id = SCHEMA(mine, ENTRIES({.type = TYPE(INT)}, {.flags = MESSAGE, .type = TYPE(CSTRING)}));

    /* A range may begin in one form and end in the other. */
    nvtxRangePushPayload(mine, PAYLOAD(id, data), 1);
    layouts();
    nvtxDomainRangePop(mine);
    nvtxRangePushA("plain");
    nvtxRangePopPayload(NULL, NULL, 0);

    data.label = "attached";
    nvtxEventAttributes_t event = {.version = NVTX_VERSION, .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE};
    event.payloadType = NVTX_PAYLOAD_TYPE_EXT;
    event.reserved0 = 1;
    event.payload.ullValue = (uintptr_t)PAYLOAD(id, data);
    nvtxDomainRangePushEx(mine, &event);
    nvtxDomainRangePop(mine);

    data.label = "started";
    nvtxRangeEndPayload(mine, nvtxRangeStartPayload(mine, PAYLOAD(id, data), 1), NULL, 0);
    nvtxDomainRangeEnd(mine, nvtxRangeStartPayload(mine, PAYLOAD(id, data), 1));
    nvtxMarkPayload(mine, PAYLOAD(id, data), 1);
    return 0;
}
