"""A job's call tree as people read it: with its lines and inlined functions, and the user's code marked."""

from __future__ import annotations

import functools
import os
import re

import numpy as np

from hpcenergy.analysis.arrays import padded_sum, sums_by
from hpcenergy.analysis.names import demangled
from hpcenergy.analysis.regions.timeline import TreeIndex
from hpcenergy.analysis.stacks import frames
from hpcenergy.analysis.stacks.attribute import StackTotals
from hpcenergy.model.recording import Floats, Mask
from hpcenergy.model.stacks import PYTHON, CallTree, SourceLine, SourceLines, StackFrame

NO_STACK = "(no stack)"
#: What compilers add to the name of a copy or a part of a function, and the linker to a version.
_SUFFIX = re.compile(r"(\.(cold|isra|constprop|part|lto_priv|localalias|llvm|_omp_fn|omp_outlined\w*)\b|@).*")
#: A procedure in a module, as gfortran, Intel's compilers and flang name it.
_FORTRAN = re.compile(r"__(\w+?)_MOD_(\w+)|([a-z]\w*?)_mp_([a-z]\w*)_|_QM([a-z]\w*?)P([a-z]\w*)")


def function_name(symbol: str) -> str:
    symbol = _SUFFIX.sub("", symbol)
    if found := _FORTRAN.fullmatch(symbol):
        return "::".join(filter(None, found.groups()))
    # gfortran numbers a contained procedure.
    return demangled(re.sub(r"\.\d+$", "", symbol))


def _readable(frame: StackFrame, lines: SourceLines) -> list[StackFrame]:
    """Return the frames that one stands for. What was inlined from a system's header is its caller's."""
    if frame.library == PYTHON:
        return [frame]
    if frames.is_runtime(frame):
        return [StackFrame(function_name(frame.function), frame.library)]
    found = lines.get(frame.binary, {}).get(frame.address) or [SourceLine("", frame.file, frame.line)]
    return [
        StackFrame(
            function_name(function or frame.function), frame.library, file and os.path.normpath(file), line
        )
        for function, file, line in found
    ]


class Calls:
    """Sums of ``StackTotals`` in such a tree. Stack 0 has nothing of its own."""

    def __init__(self, totals: StackTotals, lines: SourceLines) -> None:
        self.totals = totals
        self.tree = tree = CallTree()
        shown = [[tree.frame(one) for one in _readable(frame, lines)] for frame in totals.tree.frames]
        numbers = [0]
        for parent, leaf in zip(totals.tree.parents[1:], totals.tree.leaves[1:], strict=True):
            numbers.append(functools.reduce(self._below, shown[leaf], numbers[parent]))
        # A stack may end where a thread begins.
        for stack in (
            stack for stack, number in enumerate(numbers) if not number and totals.seconds[:, stack].any()
        ):
            frame = tree.frames[shown[totals.tree.leaves[stack]][-1]] if stack else StackFrame(NO_STACK)
            numbers[stack] = tree.add(0, tree.frame(frame))

        def summed(rows: Floats) -> Floats:
            rows = padded_sum(np.zeros((len(rows), len(numbers))), rows)
            return np.array([sums_by(np.array(numbers), row, len(tree)) for row in rows])

        self.joules = {domain: summed(joules) for domain, joules in totals.joules.items()}
        self.seconds, self.in_loop = summed(totals.seconds), summed(totals.in_loop)
        self.index = TreeIndex.of_parents(np.array(tree.parents, np.intp))

    def _below(self, stack: int, leaf: int) -> int:
        """Add a frame to a stack, unless it tells nothing, as those do in which every thread begins."""
        frame, caller = self.tree.frames[leaf], self.tree.frames[self.tree.leaves[stack]]
        if frame.function.startswith("__libc_start"):
            return 0
        is_beginning = not stack and frames.is_c_library(frame)
        is_stripped = not frame.function and frame == caller
        is_from_header = frame.library == caller.library != PYTHON and frames.is_system_header(frame.file)
        return (
            stack
            if is_beginning or is_stripped or (is_from_header and caller.file)
            else self.tree.add(stack, leaf)
        )

    def own_code(self) -> Mask:
        """Mark the stacks that end in the user's code.

        That is native code but for runtimes, unless Python calls its library; Python files that are in no
        package; and the package of a program that was installed, which a stub or -m starts.
        """
        tree = self.tree
        packages = [frames.package_of(one) if one.library == PYTHON else None for one in tree.frames]
        programs = self._installed_programs(packages)
        is_under_python = frames.stacks_with(tree, lambda frame: frame.library == PYTHON)
        extensions = {tree.frames[leaf].library for leaf in np.unique(np.array(tree.leaves)[is_under_python])}

        def is_own(frame: StackFrame, package: str | None) -> bool:
            if frame.library == PYTHON:
                return package is None or package in programs
            # An extension that has its source lines is likely the user's.
            is_built_here = bool(frame.file) and ".cpython-" not in frame.library
            return (
                bool(frame.library)
                and not frames.is_runtime(frame)
                and (frame.library not in extensions or is_built_here)
            )

        return np.array(list(map(is_own, tree.frames, packages)))[tree.leaves]

    def _installed_programs(self, packages: list[str | None]) -> set[str]:
        tree, programs, is_starting = self.tree, set(), [True]
        for parent, leaf in zip(tree.parents[1:], tree.leaves[1:], strict=True):
            frame, package = tree.frames[leaf], packages[leaf]
            is_stub = frame.function == "<module>" and not frame.file.endswith(".py")
            is_runner = "runpy" in frame.file and package == ""
            is_starting.append(is_starting[parent] and (is_stub or is_runner or frame.library != PYTHON))
            if package and is_starting[parent] and tree.frames[tree.leaves[parent]].library == PYTHON:
                caller = tree.frames[tree.leaves[parent]]
                if "runpy" in caller.file or os.path.basename(os.path.dirname(caller.file)) == "bin":
                    programs.add(package)
        return programs
