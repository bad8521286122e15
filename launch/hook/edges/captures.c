/* An edge, or a wait for a context, breaks every graph capture in that context, on any thread. So each capture is
 * counted before it begins, and then lets an edge that is under way finish. An edge never waits: it is left out. */
#include "edges.h"

/* With these results, too, a capture has ended. With any other it may go on. */
enum { CAPTURE_INVALIDATED = 901, CAPTURE_UNJOINED = 904 };

static _Atomic int open_captures, holders;
static _Atomic bool is_blind;

bool hold_off_captures(void)
{
    holders++;
    if (!open_captures && !is_blind)
        return true;
    holders--;
    return false;
}

void allow_captures(void) { holders--; }

static void wait_for_holders(void)
{
    int program_errno = errno;
    while (holders)
        sleep_ns(1000);
    errno = program_errno;
}

void lose_sight_of_captures(void)
{
    is_blind = true;
    wait_for_holders();
}

bool has_lost_sight(void) { return is_blind; }

void captures_in_forked_child(void) { holders = 0; }

void hold_off_edges(void)
{
    open_captures++;
    wait_for_holders();
}

void allow_edges(void) { open_captures--; }

int begin_capture(void *real, const word *arguments)
{
    hold_off_edges();
    int result = call_function(real, arguments);
    if (result != 0)
        allow_edges();
    return result;
}

int end_capture(void *real, const word *arguments)
{
    int result = call_function(real, arguments);
    if (result == 0 || result == CAPTURE_INVALIDATED || result == CAPTURE_UNJOINED)
        allow_edges();
    return result;
}
