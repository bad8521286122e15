"""Python that calls C, which calls Python again; a thread; and a sleep. It runs on 3.9 and later."""

import sys
import threading
import time
import zlib

SECONDS, DATA = float(sys.argv[1]), bytes(range(256)) * 1000


class Solver:
    def größe(self, end):
        while time.monotonic() < end: sum([i * i for i in range(50)])  # counting line  # fmt: skip  # noqa: E701

    def pack(self, end):
        while time.monotonic() < end:
            zlib.compress(DATA)  # packing line


def wait():
    time.sleep(SECONDS)  # sleeping line


def in_thread():
    Solver().pack(time.monotonic() + SECONDS)


def main():
    sorted([time.monotonic() + SECONDS], key=Solver().größe)
    thread = threading.Thread(target=in_thread)
    thread.start()
    wait()
    thread.join()


main()
