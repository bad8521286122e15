"""From the replays of a run to the powers of kernels, and the calls that each power holds for."""
