"""Sampled stacks: their frames, and the tree in which a node numbers them."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class ThreadState(IntEnum):
    RUNNING = 0
    READY = 1  # it waits for a core
    BLOCKED = 2


#: The library of Python's frames; and the function and library of time in the operating system.
PYTHON, KERNEL = "Python", "(kernel)"
OTHER_FUNCTIONS = "(other functions)"
MAX_STACKS = 500_000


class StackFrame(NamedTuple):
    #: Its symbol, as in the binary. Stripped code has none.
    function: str = ""
    #: The name of its binary, without the folder.
    library: str = ""
    file: str = ""
    line: int = 0
    #: For a line that is left to the merge: the binary's identity and path, and the address in it.
    binary: str = ""
    address: int = 0


class SourceLine(NamedTuple):
    #: Empty but for a function that was inlined.
    function: str
    file: str
    line: int


#: By binary and address: the line in the function itself, and then in each that was inlined there.
SourceLines = dict[str, dict[int, list[SourceLine]]]


class CallTree:
    """Stacks, each of which is its parent and one more frame. Stack 0 is empty, and a parent comes first."""

    def __init__(self) -> None:
        self.frames = [StackFrame()]
        #: For each stack: its parent, and the position of its last frame.
        self.parents, self.leaves = [0], [0]
        self._frames: dict[StackFrame, int] = {}
        self._stacks: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.parents)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CallTree) and vars(self) == vars(other)

    def frame(self, frame: StackFrame) -> int:
        """Return a frame's position, adding it if it is new."""
        if (position := self._frames.setdefault(frame, len(self.frames))) == len(self.frames):
            self.frames.append(frame)
        return position

    def add(self, parent: int, leaf: int) -> int:
        """Return a stack's number, adding it if it is new. Past the limit, new callees share one frame."""
        if len(self) >= MAX_STACKS and (parent, leaf) not in self._stacks:
            leaf = self.frame(StackFrame(OTHER_FUNCTIONS))
            if self.leaves[parent] == leaf:
                return parent
        if (number := self._stacks.setdefault((parent, leaf), len(self))) == len(self):
            self.parents.append(parent)
            self.leaves.append(leaf)
        return number

    def adopt(self, frames: list[StackFrame], parents: list[int], leaves: list[int]) -> NDArray[np.uint32]:
        """Add the stacks of another tree's lists, and return their numbers here."""
        positions, numbers = [0, *map(self.frame, frames[1:])], [0]
        for parent, leaf in zip(parents[1:], leaves[1:], strict=True):
            numbers.append(self.add(numbers[parent], positions[leaf]))
        return np.array(numbers, np.uint32)

    def lists(self) -> tuple[list[StackFrame], list[int], list[int]]:
        return self.frames, self.parents, self.leaves
