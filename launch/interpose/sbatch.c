/* Preloaded into sbatch, this has it read another text when it opens the user's script. So Slurm keeps the
 * script's own path, by which many scripts find themselves. hpcenergy/wrapper/sbatch.py sets the variables.
 *
 * The text's file mode tells the wrapper how far it came.
 */
#include <dlfcn.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Not fcntl.h, which may define open itself. */
#include <linux/fcntl.h>

#include "../hook/glibc_compat.h"

enum { WAS_LOADED = 0400, WAS_READ = 0500 };

static char *script, *text;

__attribute__((constructor)) static void at_load(void)
{
    /* A site's wrapper passes everything on to the real sbatch, which alone has Slurm's library. */
    if (!getenv("HPCENERGY_SCRIPT") || !getenv("HPCENERGY_TEXT") || !dlsym(RTLD_DEFAULT, "slurm_submit_batch_job"))
        return;
    script = realpath(getenv("HPCENERGY_SCRIPT"), NULL);
    text = strdup(getenv("HPCENERGY_TEXT"));
    if (text && !script)
        chmod(text, WAS_LOADED);

    /* The job gets sbatch's environment. This library is last in the list, behind any of the user's. */
    unsetenv("HPCENERGY_SCRIPT");
    unsetenv("HPCENERGY_TEXT");
    char *preloaded = getenv("LD_PRELOAD"), *ours = preloaded ? strrchr(preloaded, ':') : NULL;
    if (ours && strstr(ours, "/libhpcenergy-sbatch"))
        *ours = 0;
    else if (preloaded && !ours)
        unsetenv("LD_PRELOAD");
}

static const char *in_place_of(const char *path, int flags)
{
    char *real = script && text && (flags & O_ACCMODE) == O_RDONLY ? realpath(path, NULL) : NULL;
    int is_script = real && strcmp(real, script) == 0;
    free(real);
    return is_script && chmod(text, WAS_READ) == 0 ? text : path;
}

#define OPEN(function)                                                                                 \
    __attribute__((visibility("default"))) int function(const char *path, int flags, ...)             \
    {                                                                                                  \
        va_list list;                                                                                  \
        va_start(list, flags);                                                                         \
        unsigned mode = flags & (O_CREAT | __O_TMPFILE) ? va_arg(list, unsigned) : 0;                  \
        va_end(list);                                                                                  \
        int (*next)(const char *, int, ...) = (int (*)(const char *, int, ...))dlsym(RTLD_NEXT, #function); \
        return next(in_place_of(path, flags), flags, mode);                                            \
    }

OPEN(open)
OPEN(open64)
