/* Stands in for libroctx64.so. */
#include <stdint.h>
#include <stdio.h>

int roctxRangePushA(const char *label) { return printf("push %s\n", label); }
int roctxRangePop(void) { return printf("pop\n"); }
uint64_t roctxRangeStartA(const char *label) { return 100 + (uint64_t)printf("start %s\n", label); }
void roctxRangeStop(uint64_t id) { printf("stop %d\n", (int)id); }
