"""Finding out what a launch line runs, just before it starts. A failure here only leaves a gap."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
import re
import shutil
import stat
import struct
import subprocess
import time
from collections.abc import Mapping

from hpcenergy.errors import Error
from hpcenergy.model import secrets
from hpcenergy.model.provenance import (
    ASSIGNMENT,
    SHELL,
    FileIdentity,
    FileRole,
    Provenance,
    main_program,
    shell_commands,
)
from hpcenergy.system.output_files import user_name
from hpcenergy.wrapper import caller_state
from hpcenergy.wrapper.launchers import launch_line

#: How much is read of one file and of all together. Larger files are known by their size and time of change.
_SMALL_BYTES, _ALL_BYTES = 2 << 20, 8 << 20
#: How much of a script is searched for the files that it names.
_SCRIPT_BYTES = 16 << 10
#: On a slow file system, nothing more is looked at after this time. A study can afford to wait.
_PATIENCE_SECONDS, STUDY_SECONDS = 0.5, 30.0
_MOST_FILES = 400

_STEERING = re.compile(
    r"(OMP|GOMP|KMP|MKL|OPENBLAS|BLIS)_\w+|\w+_NUM_THREADS|\w+_VISIBLE_DEVICES|I_MPI_PIN\w*|ZE_AFFINITY_MASK"
    r"|CUDA_(DEVICE_ORDER|LAUNCH_BLOCKING|MPS_ACTIVE_THREAD_PERCENTAGE)|ONEAPI_DEVICE_SELECTOR"
    r"|KOKKOS_(NUM_DEVICES|DEVICE_ID|MAP_DEVICE_ID_BY)|MPICH_GPU_SUPPORT_ENABLED|SLURM_CPUS_PER_TASK"
)
_ACCOUNTS = "SLURM_JOB_ACCOUNT", "SLURM_ACCOUNT", "PBS_ACCOUNT", "LSB_PROJECT_NAME"
_JOB_NAMES = "SLURM_JOB_NAME", "PBS_JOBNAME", "LSB_JOBNAME"
#: Reading one of these "regular" files may block, or take its contents away.
_NO_DATA = re.compile(r"/(proc|sys|dev(?!/shm))/")
_IMPORT = re.compile(r"^[ \t]*(?:from|import)[ \t]+(\w+)", re.MULTILINE)
_LIBRARY = re.compile(r" => (/.*) \(0x")
_INTERPRETER, _NOTE, _BUILD_ID = 3, 4, 3


def _elf_facts(fd: int) -> tuple[str, str]:
    """Return a 64-bit ELF file's build id and its loader. Each is empty if it has none."""
    build_id = loader = ""
    if (head := os.pread(fd, 4096, 0)).startswith(b"\x7fELF\x02\x01"):
        first, size, count = struct.unpack_from("<Q14xHH", head, 32)
        for place in range(first, min(first + size * count, len(head) - size), size):
            kind, offset, length = struct.unpack_from("<I4xQ16xQ", head, place)
            data = os.pread(fd, min(length, 4096), offset) if kind in (_INTERPRETER, _NOTE) else b""
            if kind == _INTERPRETER:
                loader = os.fsdecode(data.rstrip(b"\0"))
            elif (at := data.find(struct.pack("<I4s", _BUILD_ID, b"GNU"))) >= 8:
                build_id = data[at + 8 :][: struct.unpack_from("<I", data, at - 4)[0]].hex()
    return build_id, loader


def _stamp(path: str) -> tuple[int, ...] | None:
    """Return what changes when a regular file is written or replaced. Nothing is opened."""
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return status.st_size, status.st_mtime_ns, status.st_ino
    return None


class Survey:
    """What one launch line runs, given these further ``variables`` and this descriptor as its stdin."""

    def __init__(
        self,
        command: list[str],
        variables: Mapping[str, str] = {},
        stdin: int = 0,
        seconds: float = _PATIENCE_SECONDS,
    ) -> None:
        self._environment = {os.fsdecode(k): os.fsdecode(v) for k, v in caller_state.environment().items()}
        self._is_nested = "HPCENERGY_RANK_FILE" in self._environment
        self._variables = {k: v for k, v in self._environment.items() if _STEERING.fullmatch(k)}
        self._set(variables)
        self._deadline, self._bytes_left = time.monotonic() + seconds, _ALL_BYTES
        self._files: dict[str, tuple[FileIdentity, tuple[int, ...]]] = {}
        self._loaders: dict[str, str] = {}
        self._account = next(filter(None, map(self._environment.get, _ACCOUNTS)), None)
        self._commit: str | None = None
        with contextlib.suppress(Exception):  # No launch line, however odd, may keep the job from starting.
            self._look(command, f"/proc/self/fd/{stdin}")

    def _look(self, command: list[str], stdin: str) -> None:
        if _stamp(stdin):
            path = os.path.relpath(target) if os.path.exists(target := os.readlink(stdin)) else ""
            self._add(path or stdin, "stdin", path, secrets.names_a_secret(path))
        self._command(command, depth=0)
        self._commit = self._output("git", "rev-parse", "--verify", "--quiet", "HEAD").strip() or None
        for program, loader in self._loaders.items():
            # The loader lists the libraries that it would map, and runs none of their code.
            for library in _LIBRARY.findall(self._output(loader, "--list", os.path.realpath(program))):
                self._add(library, "library")

    def result(self, has_ended: bool) -> Provenance:
        """Return what was found. Once the job has ended, also say which files have changed since."""
        get, files = self._environment.get, []
        for path, (file, stamp) in self._files.items():
            files.append(
                file | {"written": _stamp(path) != stamp} if has_ended and file["role"] != "library" else file
            )
        return Provenance(
            files=files,
            git_commit=self._commit,
            user=user_name(),
            account=self._account,
            job_name=next(map(secrets.mask_text, filter(None, map(get, _JOB_NAMES))), None),
            modules=[name for name in get("LOADEDMODULES", "").split(":") if name],
            variables=secrets.mask_tags(self._variables),
            is_nested=self._is_nested,
        )

    def _set(self, variables: Mapping[str, str]) -> None:
        self._variables |= variables
        self._environment |= variables

    def _output(self, *command: str) -> str:
        kept = {k: v for k, v in self._environment.items() if k in ("PATH", "HOME", "LD_LIBRARY_PATH")}
        with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
            if (seconds := self._deadline - time.monotonic()) > 0:
                options = {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": seconds}
                return os.fsdecode(subprocess.run(command, env=kept, **options).stdout)  # type: ignore[call-overload]
        return ""

    def _command(self, words: list[str], depth: int) -> None:
        """Add what a command names. At a ``depth`` above 0 it stands in a script."""
        if depth > 3 or time.monotonic() > self._deadline:
            return
        if not launch_line.launcher_kind(words[0]):
            self._program(words, ".", depth, is_launched=not depth)
            return
        with contextlib.suppress(Error):
            line = launch_line.parse(words)
            for pair in re.findall(r"(\w+)=([^\s,]*)", " ".join(words[: -len(line.programs[0])])):
                self._set(dict([pair]) if _STEERING.fullmatch(pair[0]) and not depth else {})
            self._account = next(iter(line.values("account")), self._account)
            folder = line.folder()
            for path in line.values("input"):
                self._add(path, "input")
            for program in line.programs:
                self._program(program, folder, depth, is_launched=True)

    def _program(self, words: list[str], folder: str, depth: int, is_launched: bool) -> None:
        """Add a program, the wrappers and the interpreter that lead to it, and its arguments."""
        main = main_program(words)
        if launch_line.launcher_kind(main[0]):
            self._command(main, depth + 1)
        # If the program is not among the words, it is inside the last of them, which is a shell's text.
        lead = words[: words.index(main[0])] if main[0] in words else words[:-1]
        pairs = {found[1]: found[2] for found in map(ASSIGNMENT.fullmatch, lead or words[:1]) if found}
        self._environment |= pairs
        self._variables |= {} if depth else pairs
        for name in dict.fromkeys([*(word for word in lead if word.isidentifier() or "/" in word), main[0]]):
            path = os.path.normpath(os.path.join(folder, name))
            is_script_here = name != words[0] and _stamp(path)
            if "/" not in name and not is_script_here:
                path = shutil.which(name, path=self._environment.get("PATH")) or path
            # The system's own tools in a script, such as mkdir, are not what the job is about.
            if is_launched or not path.startswith(("/bin/", "/usr/bin/")):
                self._executable(path, depth)
        if "-m" in lead:
            self._module(folder, main[0].partition(".")[0])
        self._arguments(words, folder, depth)

    def _arguments(self, words: list[str], folder: str, depth: int) -> None:
        has_shell = any(SHELL.fullmatch(os.path.basename(word)) for word in words)
        for before, word, masked in zip(words, words[1:], secrets.mask_words(words)[1:], strict=False):
            if has_shell and re.fullmatch(r"-[a-z]{0,3}c", before):
                self._shell_text(word, depth)
            elif word == masked:
                is_secret = secrets.names_a_secret(f"{before} {word}")
                for name in filter(None, (word, word.partition("=")[2])):
                    self._add(os.path.normpath(os.path.join(folder, name)), "input", is_secret=is_secret)

    def _executable(self, path: str, depth: int) -> None:
        """Add a program or a script, and the files that a script names."""
        if not (data := self._add(path, "program")) or data.startswith(b"\x7fELF"):
            return
        text = os.fsdecode(data[:_SCRIPT_BYTES])
        if path.endswith(".py") or re.match(r"#!.*python", text):
            self._imports(os.path.dirname(path), text)
        elif path.endswith(".sh") or re.match(r"#!.*sh\b", text):
            self._shell_text(text, depth)

    def _shell_text(self, text: str, depth: int) -> None:
        def value(found: re.Match[str]) -> str:
            return self._environment.get(found[1] or found[2], found[0])

        for words in shell_commands(text[:_SCRIPT_BYTES]):
            # Only a variable that holds a file's name is filled in, so that no other value is ever stored.
            filled = (re.sub(r"\$(?:(\w+)|\{(\w+)\})", value, word) for word in words)
            self._command(
                [new if _stamp(new) else old for new, old in zip(filled, words, strict=True)], depth + 1
            )

    def _imports(self, folder: str, text: str) -> None:
        for name in dict.fromkeys(_IMPORT.findall(text)):
            self._module(folder, name)

    def _module(self, folder: str, name: str) -> None:
        """Add a Python module or package that lies beside its script, and what that imports from there."""
        stem = os.path.normpath(os.path.join(folder, name))
        inner = (
            glob.glob(f"{glob.escape(stem)}/*.py") + glob.glob(f"{glob.escape(stem)}/[a-z]*/*.py")
            if _stamp(f"{stem}/__init__.py")
            else []
        )
        for path in [f"{stem}.py", *sorted(inner)]:
            self._imports(folder, os.fsdecode(self._add(path, "input")[:_SCRIPT_BYTES]))

    def _add(self, path: str, role: FileRole, shown: str | None = None, is_secret: bool = False) -> bytes:
        """Identify a file, if it is a regular one that is not yet known. Return what was read of it."""
        is_late = len(self._files) >= _MOST_FILES or time.monotonic() > self._deadline
        if is_late or path in self._files or not (stamp := _stamp(path)):
            return b""
        if role != "library" and _NO_DATA.match(os.path.realpath(path)):
            return b""
        # A short password could be guessed from its hash.
        is_small = stamp[0] <= min(_SMALL_BYTES, self._bytes_left) and not is_secret
        data, build_id, loader, identity = b"", "", "", f"stat:{stamp[0]}:{stamp[1]}"
        may_be_code = role == "library" or (not is_secret and os.access(path, os.X_OK))
        if is_small or may_be_code:
            with (
                contextlib.suppress(OSError, ValueError, OverflowError, struct.error),
                open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file,
            ):
                build_id, loader = _elf_facts(file.fileno())
                if build_id:
                    identity = f"build-id:{build_id}"
                elif is_small:
                    self._bytes_left -= len(data := file.read(stamp[0]))
                    identity = f"sha256:{hashlib.sha256(data).hexdigest()[:32]}"
        if role == "input" and loader:  # A wrapper script was given a program.
            role = "program"
        elif role == "program" and is_small and not (build_id or data.startswith(b"\x7fELF")):
            role = "script"
        if role == "program" and os.path.basename(loader).startswith("ld"):
            self._loaders[path] = loader
        name = secrets.mask_text(path if shown is None else shown)
        self._files[path] = FileIdentity(role=role, path=name, id=identity), stamp
        return data
