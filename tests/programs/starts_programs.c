/* Starts itself with its own LD_PRELOAD, in each way that libc has. Each child says what LD_PRELOAD it
 * sees, and which library would get its MPI calls. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define IN_CHILD(function, ...)                                                                        \
    words[1] = #function;                                                                              \
    if (vfork() == 0)                                                                                  \
        _exit(function(__VA_ARGS__));                                                                  \
    wait(NULL)

#define SPAWNED(function)                                                                              \
    words[1] = #function;                                                                              \
    function(NULL, self, NULL, NULL, words, environ);                                                  \
    wait(NULL)

int main(int count, char **given)
{
    if (count == 3) {
        Dl_info found = {.dli_fname = "/none"};
        dladdr(dlsym(RTLD_DEFAULT, "MPI_Barrier"), &found);
        return printf("%s %s %s %s\n", given[1], given[2], getenv("LD_PRELOAD"), basename(found.dli_fname)) < 0;
    }
    char *self = given[0], *words[] = {self, NULL, "last", NULL};
    int file = open(self, O_RDONLY);
    setenv("LD_PRELOAD", given[1], 1);
    IN_CHILD(execve, self, words, environ);
    IN_CHILD(execv, self, words);
    IN_CHILD(execvp, self, words);
    IN_CHILD(execvpe, self, words, environ);
    IN_CHILD(fexecve, file, words, environ);
    IN_CHILD(execl, self, self, words[1], "last", NULL);
    IN_CHILD(execlp, self, self, words[1], "last", NULL);
    IN_CHILD(execle, self, self, words[1], "last", NULL, environ);
    SPAWNED(posix_spawn);
    SPAWNED(posix_spawnp);
    return 0;
}
