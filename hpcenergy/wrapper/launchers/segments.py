"""The parts of a launch line between its colons."""

from hpcenergy.wrapper.launchers.grammar import Option


class Segment:
    """One program, with the launcher's options for it."""

    def __init__(self) -> None:
        self.words: list[str] = []  # those before the program, as the launcher will get them
        self.options: list[Option] = []
        self.command: list[str] = []
        self.dashes = False
        # (unknown option, a word after it that is either its value or the program)
        self.doubts: list[tuple[str, str]] = []
        # Where the ranks may start. Launchers differ on whether an earlier segment's folder carries over.
        self.folders: list[str] = []
        self.path: list[str] = []  # from mpirun's -path

    def values(self, *names: str) -> list[str]:
        """List the first value of each of these options."""
        return [option.values[0] for option in self.options if option.name in names and option.values]


class Segments(list[Segment]):
    """All the segments of a line."""

    def has(self, *names: str) -> bool:
        """Tell whether any segment has one of these options."""
        return any(option.name in names for segment in self for option in segment.options)

    def values(self, *names: str) -> list[str]:
        """List the first value of each of these options, in all segments."""
        return [value for segment in self for value in segment.values(*names)]
