"""How a setting is written on the shim's command line."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence


def shim_word(name: str, value: object) -> str:
    """Write a setting so that it survives a launcher that hands its words to a shell, quoted or not."""
    text = str(int(value) if isinstance(value, bool) else value)
    encoded = re.sub(rb"[^\w./=,+-]", lambda match: b"%%%02X" % match[0][0], os.fsencode(text))
    return f"--{name}={encoded.decode()}"


def shim_value(words: Sequence[str], name: str) -> str:
    """Read a setting back. As in the shim, a later word outranks an earlier one."""
    [*_, word] = (word for word in words if word.startswith(f"--{name}="))
    encoded = word.partition("=")[2].encode()
    return os.fsdecode(re.sub(rb"%(..)", lambda match: bytes([int(match[1], 16)]), encoded))


def for_launcher(
    settings: list[str], launcher: str, search: Sequence[str] = (), search_first: bool = False
) -> list[str]:
    """Complete the shim's command, up to the -- before the program.

    ``launcher`` says whose rank variables count: "srun", "none", or any other word to detect them.
    """
    own = [("launcher", launcher), ("search-first", search_first), *(("search", one) for one in search)]
    return [*settings, *(shim_word(name, value) for name, value in own), "--"]
