"""How much of a merge only rank 0 can do: python benchmarks/serial_part.py SPOOL OUTPUT

It merges in one process, and prints the seconds in all, and those outside the tasks that ranks would share.
"""

import sys
import time

from hpcenergy.api.merge import merge_spool
from hpcenergy.api.pool import Pool
from hpcenergy.store.spool.folder import SpoolFolder


class Timed(Pool):
    shared = 0.0

    def result(self, member):
        begin = time.perf_counter()
        try:
            return super().result(member)
        finally:
            self.shared += time.perf_counter() - begin


begin, pool = time.perf_counter(), Timed()
merge_spool(SpoolFolder(sys.argv[1]), sys.argv[2], keep=True, pool=pool)
print(seconds := time.perf_counter() - begin, seconds - pool.shared)
