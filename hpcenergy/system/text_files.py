"""The encoding of text files that other programs wrote."""

from __future__ import annotations

import json

UTF8 = "utf-8-sig"
_MARKED = ("utf-16", "utf-32")
_UNMARKED_UTF16 = ("utf-16-le", "utf-16-be")


def encoding_of(start: bytes, *, unmarked_utf16: bool = False) -> str:
    """Name the codec for a file that starts with these bytes: that of its byte order mark, or ``UTF8``.

    With ``unmarked_utf16``, zero bytes between the first letters also stand for UTF-16. A log is read
    without that, since one that was truncated or written by several ranks may hold zero bytes anywhere.
    """
    encoding = json.detect_encoding(start)
    return encoding if encoding in _MARKED or (unmarked_utf16 and encoding in _UNMARKED_UTF16) else UTF8
