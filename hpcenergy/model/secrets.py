"""Masking passwords, tokens and keys in launch lines, before they are stored and again when they are read.

Masking twice gives the same text. Words that tell runs apart, such as ``--max-tokens 2048``, stay.
"""

from __future__ import annotations

import contextlib
import functools
import re
import shlex
from collections.abc import Sequence

from hpcenergy.model.metadata import JobMetadata

MASK = "***"

#: These are matched against a name in small letters, with a space between its parts.
_PASSWORD = re.compile(r"(passw(or)?d|passphrase|secret|sshpass)\b")
_CREDENTIAL = re.compile(
    r"(token|\bcredentials?|\bjwt|\bbearer|\bauthorization|\w (pwd|pat)|(^|db |user |admin )pass"
    r"|(api|access|account|auth|app|private|licen[cs]e|encryption|signing|session|master) ?key)$"
)
_IN_A_VARIABLE = re.compile(r"\btoken\b|\bapi ?key\b|\w (key|pass|auth)$")
_ONLY_ABOUT_ONE = re.compile(
    r"\b(file|path|dir|stdin|url|name|type|len|length|size)$"
    r"|\b(no|ask|max|min|num|per|eos|bos|pad|unk|sep|cls|mask|stop)\b"
)
_SETTING = re.compile(r"\d{1,5}(\.\d+)?|true|false|none|yes|no|on|off", re.IGNORECASE)
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9+=-]{20,}")

_KNOWN_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:hf|gh[pousr]|npm|[sr]k_live)_[A-Za-z0-9]{16,}"
    r"|(?:github_pat_|glpat-|xox[abprs]-|nvapi-|pypi-AgE|wandb_v1_|dckr_pat_|ya29\.|AIza)[\w-]{16,}"
    r"|sk-(?=[\w-]{0,200}?[A-Za-z0-9]{16})[\w-]{20,}|A[KS]IA[0-9A-Z]{16}|eyJ[\w-]{8,2000}\.[\w-]{8,}\.[\w-]*)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*)"
)
#: What the first group holds stays: a URL's user, a signed URL's key, the scheme of an HTTP header.
_AFTER_A_LEAD = re.compile(
    r"(://[^\s/:@]{0,200}:)(?!\d+/)[^\s,]{1,500}(?=@)|([?&](?:[\w-]{1,20}-)?(?i:sig|signature)=)[^\s&'\"]+"
    r"|((?:\bBearer|(?i:authorization): *(?i:basic|token)) +)[^\s'\"]+"
)
_NAME = r"[\w.-]{1,80}"
#: A name, and what stands between it and its value: in an assignment, JSON, a header or an option.
_LEAD = re.compile(
    rf"(?<![\w.-])(?:-g?env +({_NAME}) +|({_NAME})(?:=|[\"'] *: *|: +(?!(?i:bearer|basic|token) ))"
    rf"|(-{_NAME}) +(?!--))"
)
#: A comma ends a value only where the next entry of a list begins, as in srun's --export.
_NEXT_ENTRY = r",(?:\w+=|ALL\b|[A-Z][A-Z0-9]*_[A-Z0-9_]+\b)"
_VALUE = re.compile(rf"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|(?!{_NEXT_ENTRY}|, )[^\s;&|'"])+""")
_WHOLE_WORD = re.compile(rf"((?:--?(?:env|export|set|x|e)=)?({_NAME})=)(.*?)({_NEXT_ENTRY}.*)?", re.DOTALL)
_TAKES_A_SHELL_LINE = re.compile(r"-[a-z]{0,3}c|--wrap")
_USER_AND_PASSWORD = re.compile(r"([\w.@-]+:)(?!\d+$).+")


def _is_secret(name: str, value: str) -> bool:
    parts = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    if not value or _ONLY_ABOUT_ONE.search(parts):
        return False
    if _PASSWORD.search(parts):
        return True
    is_named = _CREDENTIAL.search(parts) or (name.isupper() and _IN_A_VARIABLE.search(parts))
    return bool((is_named and not _SETTING.fullmatch(value)) or (parts == "key" and _RANDOM.fullmatch(value)))


def names_a_secret(text: str) -> bool:
    """Tell whether an option or a file's name suggests that the file holds a secret."""
    return bool(re.search(r"passw|pwd|secret|token\b|key\b|credential|netrc|\.env\b", text, re.IGNORECASE))


def mask_text(text: str) -> str:
    """Mask any text, such as a line for a shell, a URL or JSON."""
    text = _KNOWN_TOKEN.sub(MASK, _AFTER_A_LEAD.sub(lambda found: found[found.lastindex or 0] + MASK, text))
    kept, at = [], 0
    for lead in _LEAD.finditer(text):
        name = lead[lead.lastindex or 0]
        # Only a name that can be a secret's is worth finding the value of.
        if lead.start() < at or not _is_secret(name, "x1" * 10):
            continue
        before = text[lead.start() - 1 : lead.start()]
        whole = before in ("'", '"') and lead[0].endswith("=") and _VALUE.match(text, lead.start() - 1)
        if whole and whole[0].endswith(before) and _is_secret(name, text[lead.end() : whole.end() - 1]):
            kept += [text[at : lead.end()], MASK]  # The name is inside the value's quotes.
            at = whole.end() - 1
        elif (value := _VALUE.match(text, lead.end())) and _is_secret(name, value[0].strip("'\"")):
            quote = value[0][0] if value[0][0] in "'\"" else ""
            kept += [text[at : value.start()], quote + MASK + quote]
            at = value.end()
    return "".join(kept) + text[at:]


def _mask_word(word: str, before: str, earlier: str) -> str:
    is_value = earlier in ("-genv", "-env") or re.fullmatch(f"-{_NAME}", before)
    if is_value and "=" not in before and not word.startswith("--") and _is_secret(before, word):
        return MASK
    if before in ("-u", "--user") and (login := _USER_AND_PASSWORD.fullmatch(word)):
        return login[1] + MASK
    # Outside a shell's line, a value may hold spaces and quotes.
    pair = None if _TAKES_A_SHELL_LINE.fullmatch(before) else _WHOLE_WORD.fullmatch(word)
    if pair and _is_secret(pair[2], pair[3]):
        return pair[1] + MASK + mask_text(pair[4] or "")
    return mask_text(word)


def mask_words(words: Sequence[str]) -> list[str]:
    """Mask a command's words. Their number stays."""
    return list(map(_mask_word, words, ["", *words], ["", "", *words]))


@functools.lru_cache(256)
def _mask_line(line: str) -> str:
    """Mask words that were joined for a shell, and perhaps cut short inside quotes."""
    for closing in ("", "'"):
        with contextlib.suppress(ValueError):
            words = shlex.split(line + closing)
            return line if (masked := mask_words(words)) == words else shlex.join(masked)
    return mask_text(line)


def mask_facts(facts: dict[str, str]) -> dict[str, str]:
    """Mask those of a rank's facts that hold words of a launch line."""
    return facts | {
        key: _mask_line(facts[key]) for key in ("command", "runs", "trouble", "program") if key in facts
    }


def mask_tags(tags: dict[str, str]) -> dict[str, str]:
    return {key: MASK if _is_secret(key, value) else mask_text(value) for key, value in tags.items()}


def mask_job(job: JobMetadata) -> JobMetadata:
    """Mask a job's launch line, label and tags. What a study sweeps stays, as its runs differ in that."""
    masked = job.copy()
    if "command" in job:
        masked["command"] = mask_words(job["command"])
    if label := job.get("label"):
        masked["label"] = mask_text(label)
    if tags := job.get("tags"):
        masked["tags"] = mask_tags(tags) | {key: tags[key] for key in job.get("swept", []) if key in tags}
    return masked
