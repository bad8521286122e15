/* nvtx_ranges all|async: every kind of NVTX range; or one that only launches half a second of work. */
#include <dlfcn.h>
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static nvtxEventAttributes_t named(int type, const void *message)
{
    nvtxEventAttributes_t event = {.version = NVTX_VERSION, .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE};
    event.messageType = type;
    event.message.ascii = message;
    return event;
}

static void *end_elsewhere(void *id)
{
    nvtxRangeEnd(*(nvtxRangeId_t *)id);
    return NULL;
}

static void every_kind(void)
{
    nvtxDomainHandle_t mine = nvtxDomainCreateA("mine");
    nvtxEventAttributes_t plain = named(NVTX_MESSAGE_TYPE_ASCII, "attributes");
    nvtxEventAttributes_t registered = named(NVTX_MESSAGE_TYPE_REGISTERED, nvtxDomainRegisterStringA(mine, "registered"));
    nvtxMarkA("mark");

    nvtxRangePushA("outer");
    for (int i = 0; i < 3; i++) {
        nvtxRangePushEx(&plain);
        nvtxRangePop();
    }
    nvtxRangePushW(L"wide \u00e9\u4e16");
    nvtxRangePop();
    nvtxDomainRangePushEx(mine, &registered);
    nvtxDomainRangePop(nvtxDomainCreateA("mine"));
    nvtxRangePop();

    nvtxRangeId_t first = nvtxRangeStartA("started"), second = nvtxDomainRangeStartEx(mine, &registered);
    pthread_t thread;
    pthread_create(&thread, NULL, end_elsewhere, &first);
    pthread_join(thread, NULL);
    nvtxDomainRangeEnd(mine, second);

    /* Two domains' stacks, crossed. */
    nvtxRangePushA("brief");
    nvtxDomainRangePushEx(mine, &plain);
    nvtxRangePop();
    usleep(300000);
    nvtxDomainRangePop(mine);
}

int main(int count, char **words)
{
    if (count == 2 && strcmp(words[1], "all") == 0) {
        every_kind();
        return 0;
    }
    int (*launch)(const char *, int, int, double) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "fake_launch");
    nvtxRangePushA("launch");
    launch("slow", 0, 0, 0.5);
    nvtxRangePop();
    return 0;
}
