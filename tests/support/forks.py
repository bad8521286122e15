"""The command, forked from a server that has already imported it.

Imports are most of what a short recording costs. A fork is still a process of its own, with its own folder,
environment and streams, and it starts real launchers, shims and samplers.
"""

import atexit
import gc
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

#: These are read as a process starts, so a fork would not see them. The command adds PYTHONPATH itself.
_READ_AT_START = ("LD_PRELOAD", "PYTHON", "LANG", "LC_", "TZ", "HDF5_", "NPY_")
#: These load a driver into the command's own process, which looks for it in the path that it started with.
_LOAD_DRIVERS = {"calibrate", "doctor"}


def can_run(words, variables):
    """Tell whether a fork does what a new process would, with these variables added."""
    is_read_at_start = any(name.startswith(_READ_AT_START) for name in set(variables) - {"PYTHONPATH"})
    return not (is_read_at_start or _LOAD_DRIVERS & set(words))


class Server:
    """It runs one command at a time, and ends with the process that made it."""

    def __init__(self, env):
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # Python notes at its start what kind of streams it has, and the forks get pipes.
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with theirs:
            process = subprocess.Popen([sys.executable, "-IB", __file__], stdin=theirs, env=env, **pipes)
        atexit.register(process.communicate)
        atexit.register(self._channel.close)
        assert self._channel.recv(1), process.stderr.read().decode()

    def run(self, words, folder, env, stdin, timeout):
        """Return the exit status and both outputs, once the command has ended and the outputs are closed."""
        request = json.dumps([words, str(folder), env, os.getpriority(os.PRIO_PROCESS, 0)])
        readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        socket.send_fds(self._channel, [request.encode()], [stdin, *writers])
        for writer in writers:
            os.close(writer)
        child, outputs = int(self._channel.recv(16)), None
        pool = ThreadPoolExecutor()
        try:
            outputs = list(pool.map(_read, readers, timeout=timeout))
        finally:
            pool.shutdown(wait=False)
            if outputs is None:
                os.kill(child, signal.SIGKILL)
            self._channel.send(b"wait")
            status = int(self._channel.recv(16))
        return status, *outputs


def _read(descriptor):
    with open(descriptor) as file:
        return file.read()


def _serve(channel):
    """Return only in a fork, with its request."""
    channel.send(b"!")
    while True:
        request, streams, _, _ = socket.recv_fds(channel, 1 << 20, 3)
        if not request:
            os._exit(0)
        if not (child := os.fork()):
            channel.close()
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
                os.close(stream)
            return json.loads(request)
        for stream in streams:
            os.close(stream)
        channel.send(b"%d" % child)
        # Until the client asks, the child's id stays taken, and so is safe to kill.
        channel.recv(16)
        channel.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _main():
    from hpcenergy.cli import main, start, supervised_job

    start.set_up_libraries()
    supervised_job.warm_up()
    main.parser()
    gc.freeze()
    sys.argv[:], folder, env, priority = _serve(socket.socket(fileno=os.dup(0)))
    os.chdir(folder)
    os.setpriority(os.PRIO_PROCESS, 0, priority)
    # This is the note of the caller's environment that launch/command.c leaves.
    noted = {f"HPCENERGY_CALLER_{number}": "=".join(item) for number, item in enumerate(env.items())}
    os.environ.clear()
    os.environ.update(env | noted, HPCENERGY_CALLER_SIGNALS="")
    os.environ.pop("PYTHONPATH", None)
    try:
        start.main()
    except SystemExit as end:
        # Taking all the modules apart would cost more than most commands do.
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(end.code)


if __name__ == "__main__":
    _main()
