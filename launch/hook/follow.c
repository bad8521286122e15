/* Following a recorded script into the launchers that it starts, and the files that it prints to.
 *
 * The hook is preloaded into each of the script's commands, however it names them and whatever a module does to
 * PATH. In a launcher it hands over, before main, to hpcenergy/wrapper/follower.py. A site's wrapper script is
 * left alone, as the real launcher that it ends in is caught.
 */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../common/variables.h"
#include "hook.h"

static const char *const launchers[] = {"srun", "mpirun", "mpiexec", "orterun", "prterun", "jsrun", "aprun", NULL};
static const char *const submitters[] = {"sbatch", "qsub", "bsub", NULL};
/* What these print is no news: it is an input, or lines that were searched already. */
static const char *const copiers[] = {"cat", "tac", "head", "tail", "tee", "grep", "egrep", "sed", "awk", "gawk", "mawk", "cut",
                                      "tr", "sort", "uniq", "paste", "diff", "envsubst", "zcat", "gzip", "tar", NULL};

/* A name may go on after a dot, as mpiexec.hydra does. */
static bool is_one_of(const char *name, const char *const *names)
{
    size_t length = strcspn(name, ".");
    while (*names && !(strlen(*names) == length && strncmp(name, *names, length) == 0))
        names++;
    return *names;
}

bool is_launcher(const char *name) { return is_one_of(name, launchers); }

char **shim_words(size_t more, size_t *count)
{
    int fd = open_node_file(SETTINGS_FILE);
    if (fd < 0)
        return NULL;
    off_t bytes = lseek(fd, 0, SEEK_END);
    char *text = bytes > 0 ? calloc((size_t)bytes + 1, 1) : NULL;
    bool is_there = text && pread(fd, text, (size_t)bytes, 0) == bytes && access(text, X_OK) == 0;
    char **words = is_there ? calloc((size_t)bytes + more + 1, sizeof *words) : NULL;
    close(fd);
    if (!words) {
        free(text);
        return NULL;
    }
    *count = 0;
    for (char *word = text; word < text + bytes; word += strlen(word) + 1)
        words[(*count)++] = word;
    return words;
}

/* The link is named for the file, so only the first process makes it, and no descriptor is opened.
 * It reads "SIZE PATH", where SIZE is what the file held before. See hpcenergy/wrapper/followed_files.py. */
void follow_output(const char *program)
{
    const char *folder = getenv(OUTPUTS_VARIABLE);
    int program_errno = errno;
    for (int fd = 1; folder && fd <= 2 && !is_one_of(basename(program), copiers); fd++) {
        char link[PATH_MAX], text[PATH_MAX], own[32];
        struct stat status;
        /* glibc's fstat is newer than the hook may need. */
        if (syscall(SYS_fstat, fd, &status) != 0 || !S_ISREG(status.st_mode))
            continue;
        int start = sprintf(text, "%lld ", fcntl(fd, F_GETFL) & O_APPEND ? (long long)status.st_size : 0);
        sprintf(own, "/proc/self/fd/%d", fd);
        ssize_t length = readlink(own, text + start, sizeof text - (size_t)start - 1);
        if (length <= 0)
            continue;
        text[start + length] = 0;
        unsigned long long name = 0;
        for (const char *letter = text + start; *letter; letter++)
            name = (name ^ (unsigned char)*letter) * 0x100000001b3;
        if (snprintf(link, sizeof link, "%s/%llx", folder, name) < PATH_MAX)
            (void)!symlink(text, link);
    }
    errno = program_errno;
}

void follow_launcher(int count, char **words, const char *rank_file)
{
    char path[PATH_MAX] = "";
    if (count < 2 || readlink("/proc/self/exe", path, sizeof path - 1) < 0)
        return;
    const char *name = basename(path);
    if (is_one_of(name, submitters)) {
        hpcenergy_hook_note("submitted", name);
        /* That job inherits the variables, and may start on this node. */
        leave_job();
    }
    bool launches = is_launcher(name) || (strcmp(name, "flux") == 0 && strcmp(words[1], "run") == 0);
    size_t own;
    char **command = launches && may_follow_launchers() ? shim_words(3 + (size_t)count, &own) : NULL;
    if (!command)
        return;
    char *between[] = {"--follow=1", "--", (char *)getauxval(AT_EXECFN)};
    memcpy(mempcpy(command + own, between, sizeof between), words, (size_t)count * sizeof *words);
    setenv(RANK_VARIABLE, rank_file, 1); /* The script may have dropped it. */
    execv(command[0], command);
    free(command[0]);
    free(command);
}
