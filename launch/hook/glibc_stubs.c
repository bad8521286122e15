/* Stand-ins for an old glibc's libdl.so.2 and libpthread.so.0, only to link against. They are never installed.
 *
 * The linker notes in which file it found each version. In a new glibc that is libc.so.6, and a loader
 * older than 2.30 stops the program if the function is not in that very file. */
#define STUB(name, version)                                          \
    __attribute__((visibility("default"))) void stub_##name(void) {} \
    __asm__(".symver stub_" #name "," #name "@" version);

#include "glibc_compat.h"
