"""The value of --gpus."""

from __future__ import annotations

from hpcenergy.errors import Error
from hpcenergy.model.sensor import is_uuid


def parse_gpus(text: str | None) -> list[str] | None:
    """Return the entries of --gpus, or None to judge by the evidence."""
    if text is None or text == "auto":
        return None
    entries = [entry.strip() for entry in text.split(",")]
    if text not in ("all", "none") and not all(e.isdecimal() or is_uuid(e) for e in entries):
        raise Error(f"--gpus {text!r} is not understood; give auto, all, none, or indices or UUIDs like 0,2")
    return entries
