"""Made-up recordings of a loop whose kernels were replayed, with times in seconds."""

from hpcenergy.model.recording import Replay, Stretch
from support.synthetic import ns
from support.traced_jobs import Job, Work, launches, loop

#: Milliseconds and watts of a fixed cycle, which no fit can take apart.
CYCLE = {"solve/hot": (0.5, 600), "solve/cool": (0.3, 280), "solve/warm": (0.2, 420)}
_PAUSE_SECONDS, _LOOP_SECONDS = 1.0, 3.0


def undisturbed(kernels=CYCLE, seconds=5, **fields):
    job = Job(seconds)
    job.process(loop(kernels, 0.5, seconds - 0.5), [("solve", 0.4, seconds - 0.4)], **fields)
    return job.finish()


def replayed(kernels=CYCLE, repeats=None, outcome="repeated"):
    """The loop runs, is paused for each of the ``repeats``, and runs on. The last replay has the ``outcome``.

    ``repeats`` are like ``kernels``, and say what each does when it is repeated. A third number is
    the part of the stretch in which the GPU works."""
    repeats = kernels if repeats is None else repeats
    job = Job(2 * _LOOP_SECONDS + _PAUSE_SECONDS * len(repeats) + 1, replay=True)
    replays, hidden, begin = [], [], _LOOP_SECONDS + 0.5
    work = loop(kernels, 0.5, begin)
    for path, (milliseconds, watts, *busy) in repeats.items():
        name = path.rpartition("/")[2]
        rest = milliseconds / 1e3 * (1 / busy[0] - 1) if busy else 0
        calls = loop({name: (milliseconds, watts)}, begin + 0.01, begin + 0.45, rest)
        timed = [one for one in calls if one.begin > begin + 0.11]
        stretches = [
            Stretch(
                *ns([timed[0].begin, timed[-1].end + rest]).tolist(), len(timed), round(milliseconds * 1e6)
            ),
            Stretch(*ns([begin + 0.6, begin + 0.92]).tolist(), 0, 0),
        ]
        span = ns([begin, begin + _PAUSE_SECONDS]).tolist()
        call_ns = round(kernels[path][0] * 1e6)
        replays.append(
            Replay("GPU-a", name, "", Work._field_defaults["blocks"], call_ns, *span, "repeated", stretches)
        )
        hidden += calls
        begin += _PAUSE_SECONDS
    replays[-1].outcome = outcome
    work += loop(kernels, begin, begin + _LOOP_SECONDS)
    inner = launches(one for one in work if one.region != "solve")
    job.process(work, [("solve", 0.4, job.seconds - 0.4), *inner]).replays = replays
    job.draw(hidden)
    return job.finish()
