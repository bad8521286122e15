"""The words that go in front of each rank's program.

Settings travel as arguments, because launchers do not all forward variables.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import zlib
from collections.abc import Iterator

from hpcenergy.model.options import DECLARED, FLAGS, Options
from hpcenergy.store.spool import place
from hpcenergy.store.spool.folder import END_REQUEST, SpoolFolder
from hpcenergy.system import profiles
from hpcenergy.system.installation import native_path
from hpcenergy.system.sampler_settings import MachineOptions, SamplerSettings
from hpcenergy.system.site_config import cache_folder
from hpcenergy.wrapper.output_tap import can_stand_in
from hpcenergy.wrapper.shim_words import shim_word

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_SEPARATORS = set(" :;$")


def _machine_options(options: Options) -> MachineOptions:
    given: MachineOptions = {}
    if options.tdp_watts:
        given["tdp_watts"] = options.tdp_watts
    if options.ram_watts:
        given["ram_watts"] = options.ram_watts
    if options.tdp_table:
        given["tdp_table"] = options.tdp_table
    if calibrated := profiles.cpu_curves():
        given["cpu_profiles"] = calibrated
    return given


def _sampler_words(options: Options, spool: str, script: str | None) -> list[str]:
    """Make the command with which the shim starts a sampler."""
    package_root = os.path.dirname(_PACKAGE)
    import_path = [os.path.abspath(folder) for folder in sys.path if os.path.exists(folder)]
    if package_root not in import_path:
        import_path.append(package_root)
    settings: SamplerSettings = {
        "spool": spool,
        "beside": place.as_beside(spool),
        "script": script,
        "sysfs": os.path.abspath(options.sysfs),
        "options": _machine_options(options),
        "sensors": options.sensors,
        "stacks": options.stacks,
    }
    # -I would also ignore a PYTHONHOME that this very interpreter needs.
    isolation = "-s" if "PYTHONHOME" in os.environ else "-I"
    script = os.path.join(_PACKAGE, "sampler", "main.py")
    as_json = [json.dumps(value, separators=(",", ":")) for value in (import_path, settings)]
    return [sys.executable, isolation, "-S", script, *as_json]


def _link_in_cache(path: str) -> str:
    """Return a link to a file in the user's cache, where no other user can replace it, or else its path."""
    link = os.path.abspath(f"{cache_folder()}/{zlib.crc32(os.fsencode(path)):08x}/{os.path.basename(path)}")
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(link), 0o700, exist_ok=True)
        os.symlink(path, link)
    return link if os.path.realpath(link) == os.path.realpath(path) else path


def library(name: str) -> tuple[str, bool]:
    """Find one of our libraries. Return its path, and whether that can be preloaded.

    LD_PRELOAD has no way to quote its separators, so a path that has one gets a link.
    """
    path = native_path(name)
    way = _link_in_cache(path) if _SEPARATORS & set(path) else path
    return (path, False) if _SEPARATORS & set(way) else (way, True)


def _declared_settings(options: Options) -> Iterator[tuple[str, object]]:
    """Yield the options that go to the shim as they are. A list gives a word for each item, and None none."""
    for flag, name in FLAGS.items():
        option, value = DECLARED[name], getattr(options, name)
        if not option.for_shim or value is None:
            continue
        for item in value if isinstance(value, list) else [value]:
            yield flag, option.choices.index(item) if option.choices else item


def shim_settings(options: Options, run: str, spool: str, script: str | None = None) -> list[str]:
    """Return the shim, and the words that it gets under any launcher. ``script`` is a script's own run."""
    spool = os.path.abspath(spool)
    needed = [
        f"{name}={os.environ[name]}" for name in ("PYTHONHOME", "LD_LIBRARY_PATH") if os.environ.get(name)
    ]
    hook, can_preload = library("libhpcenergy.so")
    watches_cuda = options.preload and can_preload and options.traces_gpus
    interposers = {"interpose": options.mpi, "roctx": options.roctx, "cuda": watches_cuda}
    settings = [
        ("run", run),
        ("spool", spool),
        ("beside", place.as_beside(spool) or ""),
        ("hook", hook),
        ("follower", os.path.join(_PACKAGE, "wrapper", "follower.py")),
        *_declared_settings(options),
        ("trace-gpus", options.traces_gpus),
        ("preload", options.preload and can_preload),
        ("whole-lines", bool(options.phases and not options.phase_log and can_stand_in())),
        *(
            ("interposer", library(f"libhpcenergy-{name}.so")[0])
            for name, wanted in interposers.items()
            if wanted
        ),
        *(("sampler", word) for word in _sampler_words(options, spool, script)),
        *(("sampler-env", entry) for entry in needed),
    ]
    if options.replay:
        settings.append(("replay-after-ms", round((options.replay_after or 0) * 1000)))
        settings.append(("replay-end", SpoolFolder(spool).launch_file(END_REQUEST)))
    return [native_path("hpcenergy-shim"), *(shim_word(name, value) for name, value in settings)]
