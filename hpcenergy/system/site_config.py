"""A site's or a user's settings, from TOML files. docs/site.md describes them."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import dataclass, field
from typing import Any

from hpcenergy.errors import Error
from hpcenergy.model.options import DECLARED, FLAGS


@dataclass
class SiteConfig:
    """The settings of all the files together."""

    #: Recording options by their long names.
    defaults: dict[str, object] = field(default_factory=dict)
    #: Watts a package, by a part of the processor's name.
    tdp: dict[str, float] = field(default_factory=dict)


def user_folder() -> str:
    """Return the folder of this user's settings and profiles."""
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "hpcenergy")


def cache_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "hpcenergy")


def _read(path: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        with open(path, encoding="utf-8-sig") as file:
            return tomllib.loads(file.read())
    except OSError as error:
        raise Error(f"cannot read the settings {path}: {error.strerror}", "check HPCENERGY_CONFIG") from None
    except ValueError as error:
        raise Error(f"{path} is not valid TOML: {error}", "correct that line") from None


def _files() -> list[str]:
    places = ["/etc/hpcenergy.toml", f"{sys.prefix}/etc/hpcenergy.toml", f"{user_folder()}/config.toml"]
    return [*filter(os.path.exists, places), *filter(None, [os.environ.get("HPCENERGY_CONFIG")])]


def factors() -> dict[str, object]:
    """Read the defaults for a footprint. A broken file stops a recording, but not the reading of a job."""
    found: dict[str, object] = {}
    for path in _files():
        with contextlib.suppress(Error, TypeError, ValueError):
            found.update(_read(path).get("defaults", {}))
    return found


def load() -> SiteConfig:
    """Read the settings files, of which later ones outrank earlier ones."""
    config = SiteConfig()
    for path in _files():
        for section, table in _read(path).items():
            if section not in ("defaults", "tdp") or not isinstance(table, dict):
                raise Error(f"{path} has {section!r} at its top", "put settings under [defaults] or [tdp]")
            for key, value in table.items():
                option = DECLARED.get(FLAGS.get(key.replace("_", "-"), ""))
                if section == "tdp":
                    if type(value) not in (int, float) or not 0 < value < 1e5:
                        raise Error(
                            f"{path}: the TDP of {key!r} is not a power", 'write it like "EPYC 7A53" = 280'
                        )
                    config.tdp[key] = value
                elif option and option.command_line_only:
                    raise Error(f"{path}: {key!r} can be given only on the command line", "remove it there")
                elif not option or isinstance(value, dict | list):
                    raise Error(
                        f"{path}: {key!r} is not a recording option with one value", "see hpcenergy --help"
                    )
                else:
                    config.defaults[key.replace("-", "_")] = [value] if option.pair else value
    return config
