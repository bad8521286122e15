"""What a recorded script's launcher hands over to: IMPORT-PATH SHIM SETTINGS -- FILE WORDS.

It becomes that launcher, with the shim in front of each rank. Whatever goes wrong, the launcher runs.
"""

import os
import sys


def follow(settings: list[str], file: str, name: str, *arguments: str) -> None:
    import shlex
    import shutil

    from hpcenergy.errors import Error
    from hpcenergy.model import secrets
    from hpcenergy.wrapper import rewrite, supervise
    from hpcenergy.wrapper.launchers import launch_line
    from hpcenergy.wrapper.launchers.grammar import NoProgramError
    from hpcenergy.wrapper.shim_words import for_launcher, shim_word

    # Open MPI goes by whether it was called with a path.
    command = [name if shutil.which(name) == file else file, *arguments]
    step, kind = os.urandom(6).hex(), launch_line.launcher_kind(file) or ""
    shown = secrets.mask_words([name, *arguments])
    facts = {"command": shlex.join(shown)[:500], "launcher": kind, "starts": step}
    try:
        line = launch_line.parse(command)
        line.check_programs()
        first, *rest = line.programs[0]
        if any(
            word.endswith("/hpcenergy-shim") for word in line.programs[0]
        ):  # The script records this itself too.
            first, *rest = rest[rest.index("--") + 1 :]
        facts["runs"] = shlex.join(secrets.mask_words([os.path.basename(first), *rest]))[:500]
        # With samplers of its own, as Slurm kills those of a step when that step ends.
        own = [shim_word("run", step), shim_word("step", step), shim_word("fact", f"launcher={kind}")]
        command = rewrite.wrapped(line, [*settings, *own])
    except NoProgramError:
        facts = {}
    except Exception as error:
        from hpcenergy.wrapper import allocation, launch

        trouble = str(error) if isinstance(error, Error) else repr(error)
        for word, masked in zip(arguments, shown[1:], strict=True):
            trouble = trouble.replace(word, masked)
        facts["trouble"] = trouble[:500]
        if kind == "mpirun" and len(allocation.host_names()) <= 1 and not launch.names_hosts(command):
            facts["stays_here"] = "1"
    words = [shim_word("fact", f"{key}={' '.join(value.splitlines())}") for key, value in facts.items()]
    supervise.become([*for_launcher([*settings, shim_word("role", "launcher"), *words], "none"), *command])


def run_unchanged(file: str, *words: str) -> None:
    """Become the launcher with no help from the package, which may have been removed while the script ran."""
    import itertools
    import signal

    noted = (os.environb.get(b"HPCENERGY_CALLER_%d" % number) for number in itertools.count())
    environment = dict(entry.partition(b"=")[::2] for entry in iter(noted.__next__, None) if entry)
    environment.pop(b"HPCENERGY_RANK_FILE", None)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execve(file, list(words), environment)


if __name__ == "__main__":
    import json

    sys.path[:] = json.loads(sys.argv[1])
    dashes = sys.argv.index("--")
    try:
        follow([word for word in sys.argv[2:dashes] if word != "--follow=1"], *sys.argv[dashes + 1 :])
    except Exception:
        run_unchanged(*sys.argv[dashes + 1 :])
