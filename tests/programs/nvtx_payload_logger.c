/* A user's own NVTX tool for payloads. It prints what it is told, and needs its own ids back. */
#include <nvtx3/nvToolsExtPayload.h>
#include <stdio.h>
#include <stdlib.h>

static int log_call(const char *call, void *domain, const nvtxPayloadData_t *payloads, size_t count)
{
    (void)domain;
    return printf("%s %zu %llu\n", call, count, count ? (unsigned long long)payloads->schemaId : 0);
}

static uint64_t enrol(void *domain, const nvtxPayloadSchemaAttr_t *schema)
{
    static uint64_t last = 7700000000;
    log_call("schema", domain, NULL, 0);
    return schema->schemaId ? schema->schemaId : ++last;
}

static void mark(void *in, const nvtxPayloadData_t *data, size_t count) { log_call("mark", in, data, count); }
static int push(void *in, const nvtxPayloadData_t *data, size_t count) { return log_call("push", in, data, count); }
static int pop(void *in, const nvtxPayloadData_t *data, size_t count) { return log_call("pop", in, data, count); }
static uint64_t start(void *in, const nvtxPayloadData_t *data, size_t count) { return 5500 + log_call("start", in, data, count); }

static void end(void *in, uint64_t id, const nvtxPayloadData_t *data, size_t count)
{
    printf("%d ", (int)id);
    log_call("end", in, data, count);
}

int InitializeInjectionNvtxExtension(nvtxExtModuleInfo_t *module)
{
    intptr_t *slots = module->segments->functionSlots;
    slots[NVTX3EXT_CBID_nvtxPayloadSchemaRegister] = (intptr_t)enrol;
    slots[NVTX3EXT_CBID_nvtxMarkPayload] = (intptr_t)mark;
    slots[NVTX3EXT_CBID_nvtxRangePushPayload] = (intptr_t)push;
    slots[NVTX3EXT_CBID_nvtxRangePopPayload] = (intptr_t)pop;
    slots[NVTX3EXT_CBID_nvtxRangeStartPayload] = (intptr_t)start;
    slots[NVTX3EXT_CBID_nvtxRangeEndPayload] = (intptr_t)end;
    return !getenv("TOOL_FAILS");
}
