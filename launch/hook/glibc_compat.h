/* The hook is preloaded into programs that may bring an older glibc, as in a container. glibc
 * 2.34 gave new versions to the functions that it moved into libc; ask for the old ones. */
#ifndef HPCENERGY_GLIBC_COMPAT_H
#define HPCENERGY_GLIBC_COMPAT_H

#include <features.h>

#if defined(__GLIBC__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#if defined(__x86_64__)
#define OLDEST_GLIBC "GLIBC_2.2.5"
#elif defined(__aarch64__) || (defined(__powerpc64__) && defined(__LITTLE_ENDIAN__))
#define OLDEST_GLIBC "GLIBC_2.17"
#endif
#endif

#ifdef OLDEST_GLIBC
#ifdef STUB
#define OLDEST_VERSION(name) STUB(name, OLDEST_GLIBC)
#else
#define OLDEST_VERSION(name) __asm__(".symver " #name "," #name "@" OLDEST_GLIBC);
#endif

#ifndef ONLY_pthread
OLDEST_VERSION(dladdr)
OLDEST_VERSION(dlclose)
OLDEST_VERSION(dlerror)
OLDEST_VERSION(dlopen)
OLDEST_VERSION(dlsym)
OLDEST_VERSION(dlvsym)
#endif
#ifndef ONLY_dl
OLDEST_VERSION(pthread_attr_getstack)
OLDEST_VERSION(pthread_create)
OLDEST_VERSION(pthread_detach)
OLDEST_VERSION(pthread_getattr_np)
OLDEST_VERSION(pthread_key_create)
OLDEST_VERSION(pthread_mutex_trylock)
OLDEST_VERSION(pthread_once)
OLDEST_VERSION(pthread_setspecific)
#endif
#endif

#endif
