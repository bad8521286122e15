"""How a setting is written on the shim's command line."""

from __future__ import annotations

import os
import re


def shim_word(name: str, value: object) -> str:
    """Write a setting so that it survives a launcher that hands its words to a shell, quoted or not."""
    encoded = re.sub(rb"[^\w./=,+-]", lambda match: b"%%%02X" % match[0][0], os.fsencode(str(value)))
    return f"--{name}={encoded.decode()}"
