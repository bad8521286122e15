#include "process.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

uint64_t parse_digits(const char *text)
{
    uint64_t number = 0;
    for (; *text >= '0' && *text <= '9'; text++)
        number = number * 10 + (uint64_t)(*text - '0');
    return number;
}

uint64_t pid_namespace(void)
{
    char link[64] = "";
    if (readlink("/proc/self/ns/pid", link, sizeof link - 1) < 0)
        return 0;
    return parse_digits(link + strlen("pid:["));
}

bool allow_tracer(const char *node_folder)
{
    char path[256], link[64] = "";
    int before = errno;
    size_t length = strlen(node_folder);
    bool fits = length < sizeof path - sizeof "/" TRACER_FILE;
    if (fits)
        memcpy(mempcpy(path, node_folder, length), "/" TRACER_FILE, sizeof "/" TRACER_FILE);
    /* The link holds a pid and its namespace. In another namespace, that number is another process's. */
    const char *space = fits && readlink(path, link, sizeof link - 1) > 0 ? strchr(link, ' ') : NULL;
    bool is_named = space && parse_digits(space + 1) == pid_namespace();
    if (is_named)
        prctl(PR_SET_PTRACER, (unsigned long)parse_digits(link), 0, 0, 0);
    errno = before;
    return is_named;
}

static const char *skip_fields(const char *text, int count)
{
    while (text && count--)
        text = strchr(text + 1, ' ');
    return text;
}

uint64_t process_start_ticks(int pid)
{
    char line[1024];
    snprintf(line, sizeof line, "/proc/%d/stat", pid);
    int fd = open(line, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    ssize_t length = read(fd, line, sizeof line - 1);
    close(fd);
    line[length > 0 ? length : 0] = 0;

    /* After the name, which may hold anything, come fields 3 (state), 20 and 22 of proc(5). */
    const char *state = skip_fields(strrchr(line, ')'), 1);
    const char *threads = skip_fields(state, 17), *started = skip_fields(threads, 2);
    if (!started)
        return 0;
    /* A zombie with threads is a live process whose main thread has left. */
    if ((state[1] == 'Z' || state[1] == 'X') && parse_digits(threads + 1) <= 1)
        return 0;
    return parse_digits(started + 1) + 1;
}
