#ifndef HPCENERGY_CALLER_H
#define HPCENERGY_CALLER_H

/* Note the environment and the signals that this process was given, which Python will change as it starts.
 * hpcenergy/wrapper/caller_state.py hands them on to the job. */
void note_caller(void);

#endif
