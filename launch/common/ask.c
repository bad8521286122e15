#include "ask.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "rank_file.h"

int fifo_open(const char *folder, const char *name)
{
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path)
        return -1;
    return open(path, O_WRONLY | O_NONBLOCK | O_CLOEXEC | O_NOFOLLOW);
}

void write_without_signal(int fd, const char *bytes, size_t count)
{
    sigset_t broken_pipe, before, pending;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    /* On Linux this acts on the calling thread, and unlike pthread_sigmask it is in every libc. */
    sigprocmask(SIG_BLOCK, &broken_pipe, &before);
    sigpending(&pending);
    if (write(fd, bytes, count) < 0 && errno == EPIPE && !sigismember(&pending, SIGPIPE))
        sigtimedwait(&broken_pipe, NULL, &(struct timespec){0});
    sigprocmask(SIG_SETMASK, &before, NULL);
}

void fifo_poke(int fifo) { write_without_signal(fifo, "", 1); }

void samplers_open(struct samplers *samplers, const char *folder)
{
    samplers->count = 0;
    DIR *entries = opendir(folder);
    if (!entries)
        return;
    for (struct dirent *entry; samplers->count < MAX_SAMPLERS && (entry = readdir(entries));) {
        if (strncmp(entry->d_name, ASK_PREFIX, strlen(ASK_PREFIX)) != 0)
            continue;
        int fifo = fifo_open(folder, entry->d_name);
        if (fifo >= 0)
            samplers->fifos[samplers->count++] = fifo;
    }
    closedir(entries);
}

static bool answered(int fifo)
{
    int unread = 0;
    if (ioctl(fifo, FIONREAD, &unread) != 0 || unread == 0)
        return true;
    /* With no events requested, this sleeps for 2 ms unless the reader goes. */
    return poll(&(struct pollfd){.fd = fifo}, 1, 2) > 0;
}

void samplers_ask(struct samplers *samplers, int timeout_ms)
{
    int64_t deadline_ns = now_ns() + timeout_ms * INT64_C(1000000);
    for (int i = 0; i < samplers->count; i++)
        fifo_poke(samplers->fifos[i]);
    for (int i = 0; i < samplers->count; i++)
        while (!answered(samplers->fifos[i]) && now_ns() < deadline_ns)
            continue;
}

void samplers_close(struct samplers *samplers)
{
    while (samplers->count)
        close(samplers->fifos[--samplers->count]);
}
