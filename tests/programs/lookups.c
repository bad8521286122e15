/* Prints what dlsym, dlopen and dlerror answer. It is built as the program, as a library that the program loads
 * privately, and with -DINTERPOSER as somebody else's dlsym. */
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#if defined(INTERPOSER)
int interposed;

__attribute__((optimize("O2"))) void *dlsym(void *handle, const char *name)
{
    static void *(*next)(void *, const char *);
    if (!next) {
        void *(*of_libc)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
        of_libc = of_libc ? of_libc : dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17");
        next = INTERPOSER ? of_libc(RTLD_NEXT, "dlsym") : of_libc;
    }
    interposed += name[0] == 'p';
    return next(handle, name);
}
#else
static void ask(const char *who, void *handle, const char *name)
{
    Dl_info place = {0};
    errno = EDOM;
    void *found = dlsym(handle, name);
    int number = errno;
    const char *error = dlerror();
    printf("%s %s: errno %d, %s, ", who, name, number, error ? error : "no error");
    printf("%s\n", found && dladdr(found, &place) ? strrchr(place.dli_fname, '/') : "nowhere");
}

static void ask_all(void)
{
    const char *names[] = {"private_name", "puts", "absent", "cuInit", "cuStreamEndCapture", "cuGetProcAddress_v2", "cu", ""};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        ask("default", RTLD_DEFAULT, names[i]);
        ask("next", RTLD_NEXT, names[i]);
        ask("program", dlopen(NULL, RTLD_NOW), names[i]);
    }
    printf("%s\n", dlopen("absent.so", RTLD_NOW) ? "loaded" : dlerror());
    fflush(stdout);
}

#if defined(LIBRARY)
void private_name(void) { ask_all(); }
#else
int main(void)
{
    ask_all();
    /* Only the caller's own RUNPATH leads to it. */
    void *library = dlopen("libprivate.so", RTLD_NOW);
    void (*ask_there)(void) = library ? dlsym(library, "private_name") : ask_all;
    printf("%s\n", library ? "private" : "no library");
    ask_there();
    if (fork() == 0)
        ask_all(), ask_there(), _exit(0);
    wait(NULL);
    int *count = dlsym(RTLD_DEFAULT, "interposed");
    printf("interposed %d\n", count && *count > 5);
}
#endif
#endif
