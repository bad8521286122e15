"""The ways out of a launch line that cannot be wrapped."""

from hpcenergy.errors import Error
from hpcenergy.wrapper.launchers.grammar import Grammar

_EXEC = "hpcenergy --spool DIR exec --"
_MERGE = "then: hpcenergy merge DIR"


class NoProgramError(Error):
    """A launcher's line that starts nothing, such as one that asks for its version."""


def exec_form(launcher: str) -> str:
    """Write the line with which a launcher starts hpcenergy once per rank."""
    return f"{launcher} ... {_EXEC} PROGRAM, {_MERGE}"


def no_program(launcher: str) -> Error:
    """Refuse a line that starts nothing."""
    return NoProgramError(f"this line starts no program; use: hpcenergy {launcher} OPTIONS PROGRAM ARGS")


def in_container(launcher: str, cause: str) -> Error:
    """Refuse a line whose ranks start in a container, which would have to hold the shim and our Python."""
    return Error(
        f"{cause} starts the ranks in a container, where this hpcenergy is not installed; install it in "
        f"the image, choose a shared DIR that the container mounts, and use: {exec_form(launcher)}"
    )


def programs_in_file(grammar: Grammar, option: str) -> Error:
    """Refuse a line whose programs are listed in a file."""
    # Otherwise it would ship the hpcenergy command without the files that this needs.
    added = f" and with {grammar.no_shipping}" if grammar.no_shipping else ""
    return Error(
        f"cannot wrap {grammar.name} {option}; in its file, put '{_EXEC}' before each program, "
        f"run {grammar.name} without hpcenergy in front{added}, {_MERGE}"
    )


def ambiguous(option: str, word: str, *, attach: bool) -> Error:
    """Refuse a line in which an unknown option hides where the program begins."""
    return Error(
        f"cannot tell whether {word!r} is the program or a value of the unknown option {option}; "
        "put -- before the program" + (f", and attach any value: {option}=VALUE" if attach else "")
    )
