#include "caller.h"

#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NOTE "HPCENERGY_CALLER_"

static void note_environment(char **given)
{
    char name[64];
    for (int i = 0; given[i]; i++) {
        snprintf(name, sizeof name, NOTE "%d", i);
        setenv(name, given[i], 1);
    }
}

/* One digit a signal, from signal 1: 1 if it is ignored, plus 2 if it is blocked. */
static void note_signals(void)
{
    char states[NSIG] = "";
    sigset_t blocked;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        bool ignored = sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
        states[number - 1] = (char)('0' + ignored + 2 * (sigismember(&blocked, number) == 1));
    }
    setenv(NOTE "SIGNALS", states, 1);
}

void note_caller(void)
{
    /* The first new variable moves environ to a copy, unless it is one already, which may then be freed. */
    size_t count = 0;
    while (environ[count])
        count++;
    char *given[count + 1];
    note_environment(memcpy(given, environ, sizeof given));
    note_signals();
}
