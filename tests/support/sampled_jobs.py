"""Samples of stacks, made up from what each thread does at each time."""

import numpy as np

from hpcenergy.model.recording import STACK_SAMPLE
from hpcenergy.model.stacks import CallTree, StackFrame, ThreadState
from support.synthetic import ns

PID = 100


def sampled(threads, seconds, span=0.02, seed=0):
    """A thread is a function of the time that gives a stack, such as "main;read@libc.so.6 blocked".

    The first is the main thread. All are looked at together, once in each span.
    """
    tree, rows, random = CallTree(), [], np.random.default_rng(seed)
    for begin in np.arange(0, seconds - 1e-9, span):
        time = min(begin + span * random.random(), seconds)
        for thread, stack_at in enumerate(threads, PID):
            text, stack = stack_at(time), 0
            text, _, state = text.partition(" ")
            for name in text.split(";"):
                function, _, library = name.partition("@")
                stack = tree.add(stack, tree.frame(StackFrame(function, library or "solver")))
            rows.append(
                (
                    *ns([time, begin, begin + span]),
                    stack,
                    PID,
                    thread,
                    ThreadState[state.upper() or "RUNNING"],
                )
            )
    return tree, np.array(rows, STACK_SAMPLE)
