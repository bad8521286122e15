"""The names that C++ and JAX make, as people can read them: short, but still different from one another."""

from __future__ import annotations

import ctypes
import functools
import re
import zlib
from collections.abc import Iterable

from hpcenergy.model.recording import KOKKOS_WORK_KINDS, RegionTree

#: Kokkos names an unlabelled kernel by its functor's type, as typeid gives it, and a tag's after a slash.
_BARE_TYPE = re.compile(r"(N[KS\d]|Z[NL\d]|St?\d|\d+[A-Za-z_]\w{3}|3[A-Z])\w*")
_NAMESPACES = re.compile(r"(?:\(anonymous namespace\)|\w+)::")
_LAMBDA = re.compile(r"\{lambda[^{}]*\}")
_ARGUMENTS = re.compile(r"\([^()]*\)")
_TEMPLATE = re.compile(r"<[^<>]*>")
#: Words in template arguments that do not tell one kernel from another.
_PLAIN_WORDS = re.compile(
    r"\d\w*|bool|char|const|double|false|float|int|long|operator|short|signed|true|unsigned|void"
    r"|array|tuple|Array|OffsetCalculator|TrivialOffsetCalculator|TensorListMetadata|gpu_kernel_impl\w*|\w+With(out)?Cast"
    r"|Cuda|HIP|SYCL|OpenMP|Serial|Threads|\w+Space|Layout\w+|Device|View|MemoryTraits"
)
_MOST_TELLING_WORDS, _MOST_TEMPLATE_WORDS = 3, 5
#: In a symbol: a reference to an earlier part, a value, or the length of the identifier that follows.
_MANGLED_PART = re.compile(r"[ST][0-9A-Z]*_|(?P<value>\d+)E(?![a-z]{3})|(?P<length>\d+)")
#: XLA, which runs JAX, names a range "Kind:#key=value,key=value#".
_XLA_RANGE = re.compile(r"(\w+):#(\w+=.*)#")


@functools.lru_cache(maxsize=4096)
def _demangle(symbol: str) -> str:
    runtime = ctypes.CDLL("libstdc++.so.6")  # NumPy needs it too.
    demangle = runtime["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    if not (address := demangle(symbol.encode(errors="replace"), None, None, ctypes.byref(ctypes.c_int()))):
        return _outline(symbol)
    text = ctypes.string_at(address).decode(errors="replace")
    runtime.free(ctypes.c_void_p(address))
    return text.removeprefix("void ")


def _outline(symbol: str) -> str:
    """Demangle a function template roughly, as its identifiers and values and a checksum of the symbol.

    libstdc++ refuses symbols of over 1,024 characters, such as CUTLASS's, and those that were cut short.
    """
    words: list[str] = []
    position, is_nested = 0, False
    while part := _MANGLED_PART.search(symbol, position):
        is_nested &= part.start() == position
        position = part.end() + int(part["length"] or 0)
        word = symbol[part.end() : position] or part["value"]
        if word and is_nested and part["length"]:
            words[-1] += f"::{word}"
        elif word:
            words.append(word)
        is_nested = bool(word and part["length"])
    if not symbol.startswith("_Z") or len(words) < 2:
        return symbol
    return f"{words[0]}<{', '.join(words[1:])}>(symbol {zlib.crc32(symbol.encode(errors='replace')):08x})"


def demangled(name: str) -> str:
    """Return a C++ symbol as it stands in the source, and any other name as it is."""
    return _demangle(name) if name.startswith("_Z") else name


def in_full(name: str) -> str:
    """Demangle a symbol, or a bare type and its tag."""
    parts = name.split("/")
    if len(parts) <= 2 and all(_BARE_TYPE.fullmatch(part) for part in parts):
        return "/".join(map(_demangle, parts))
    return demangled(name)


def _is_signature(name: str) -> bool:
    """Tell a demangled name from a label: it ends in arguments, with no space before their bracket."""
    if not name.endswith(")") or " <- " in name:
        return False
    depth = 0
    for position in reversed(range(1, len(name))):
        depth += (name[position] == ")") - (name[position] == "(")
        if depth == 0:
            return name[position - 1] != " "
    return False


def _without(pattern: re.Pattern[str], text: str) -> str:
    while (shorter := pattern.sub("", text)) != text:
        text = shorter
    return text


def bare_function(name: str) -> str:
    """Return a C++ function with its scopes, but with no arguments, template arguments or return type."""
    if not (_is_signature(name.removesuffix(" const")) or "::" in name):
        return name
    text = name.replace("(anonymous namespace)::", "").replace("operator()", "operator@")
    text = _without(_TEMPLATE, _without(_ARGUMENTS, re.sub(r"\[abi:\w+\]| const\b", "", text)))
    return re.sub(r"^(?!operator)[\w:*&]+ ", "", text).replace("operator@", "operator()") or name


def short_function(name: str) -> str:
    """Return a function with only its innermost scope, or a library without its version."""
    owner, is_lambda, _ = bare_function(name).partition("::{lambda")
    short = re.sub(r"(?<=\.so)[.\d]+$", "", "::".join(owner.split("::")[-2:]))
    return f"lambda in {short}" if is_lambda else short


def _short(full: str) -> str:
    """Cut a name down to its function or type, and the telling words of its template arguments."""
    if found := re.fullmatch(r"(.*)::\{lambda.*#(\d+)\}", full):
        function = _without(_TEMPLATE, _without(_ARGUMENTS, _without(_LAMBDA, found[1])))
        words = [word for word in re.findall(r"\w+", function) if word not in ("const", "operator")]
        return f"lambda {found[2]} in {words[-1]}" if words else full
    text = _without(_ARGUMENTS, _NAMESPACES.sub("", _LAMBDA.sub("", full)))
    function, _, arguments = text.partition("<")
    words = [word for word in re.findall(r"\w+", arguments) if not _PLAIN_WORDS.fullmatch(word)]
    function = function.strip() or full
    if function.startswith("cuda_parallel_launch") and len(words) > 1:
        function, *words = dict.fromkeys(words)
    words = list(dict.fromkeys(words))[:_MOST_TEMPLATE_WORDS]
    return f"{function}<{', '.join(words)}>" if words else function


def _short_xla(kind: str, fields: str) -> str:
    """Name a range of XLA's by the operation or module that it runs, or else by its kind and fields."""
    values = dict(re.findall(r"(\w+)=(.*?)(?=,\w+=|$)", fields))
    return values.get("hlo_op") or values.get("hlo_module") or " ".join([kind, *values.values()])


def short_name(name: str) -> str:
    """Return a name that C++ or XLA made in short. A label that someone wrote stays as it is."""
    if found := _XLA_RANGE.fullmatch(name):
        return _short_xla(*found.groups())
    full = in_full(name)
    if full == name and not (_is_signature(name) or re.fullmatch(r"\w+(::\w+)+<.*>(/[\w:<>, ]+)?", name)):
        return name
    functor, _, tag = full.rpartition("/") if "/" in full and not _is_signature(full) else (full, "", "")
    return (
        _short(tag)
        if re.search("[Tt]ag", tag) and len(tag) > 8
        else "/".join(map(_short, filter(None, [functor, tag])))
    )


def _words(name: str) -> list[str]:
    """List the words of a name that may tell it from others. XLA's keys and ids tell a reader nothing."""
    if found := _XLA_RANGE.fullmatch(name):
        return re.findall(r"\w+", re.sub(r"\w+_id=\d+|hlo_op=[^,]*|\w+=|jit\(", "", found[2]))[:1]
    return re.findall(r"\w+", in_full(name))


def display_names(names: Iterable[str]) -> dict[str, str]:
    """Give each name in short. Where several would look alike, the words in which they differ follow."""
    alike: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        alike.setdefault(short_name(name), []).append(name)
    found = {}
    for short, group in alike.items():
        words = [_words(name) for name in group] if group[1:] else [[]]
        groups: list[tuple[list[int], list[str]]] = [(list(range(len(group))), [])]
        # Each word that splits a group of names is one that tells them apart.
        for place in range(max(map(len, words))):
            splits: list[tuple[list[int], list[str]]] = []
            for members, told in groups:
                by_word: dict[str, list[int]] = {}
                for n in members:
                    by_word.setdefault("".join(words[n][place : place + 1]), []).append(n)
                splits += [
                    (own, [*told, word] if len(by_word) > 1 and word else told)
                    for word, own in by_word.items()
                ]
            groups = splits
        for members, told in groups:
            for count, n in enumerate(members, 1):
                marks = [*told[-_MOST_TELLING_WORDS:], *[f"#{count}"] * (count > 1)]
                found[group[n]] = f"{short} [{', '.join(marks)}]" if marks and group[n] != short else short
    return found


def kernel_name(regions: RegionTree, region: int, name: int) -> str:
    """Name a GPU call by its ``region`` and ``name``: with its Kokkos label if it has one."""
    if regions.kinds[region] in KOKKOS_WORK_KINDS:
        return regions.names[region]
    return demangled(regions.names[name])
