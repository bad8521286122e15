"""Warnings, gathered so that a thousand nodes with one problem make one line."""

from __future__ import annotations

import re

from hpcenergy.analysis.wording import some_of
from hpcenergy.model.results.figure import Message


class Warnings:
    """A collection of warnings, in the order in which each first came."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, str, str], dict[str, None]] = {}

    def add(self, code: str, message: str, place: str = "", advice: str = "") -> None:
        """Note a warning. ``place`` is a host or a sensor; those that share a message are listed after it."""
        self._places.setdefault((code, message, advice), {})[place] = None

    def merge(self, other: Warnings) -> None:
        for warning, places in other._places.items():
            self._places.setdefault(warning, {}).update(places)

    def merge_new_kinds(self, other: Warnings) -> None:
        """Merge all but those that only repeat a warning of the same place, with other numbers."""

        def kind(code: str, message: str, place: str) -> tuple[str, str, str]:
            return code, re.sub(r"\d+", "", message), place

        known = {kind(*warning[:2], place) for warning, places in self._places.items() for place in places}
        for (code, message, advice), places in other._places.items():
            for place in (place for place in places if kind(code, message, place) not in known):
                self.add(code, message, place, advice)

    def as_json(self) -> list[Message]:
        messages = []
        for (code, message, advice), places in self._places.items():
            where = some_of([place for place in places if place])
            text = f"{message} ({where})." if where else f"{message}."
            messages.append(Message(code=code, message=f"{text} {advice}".strip()))
        return messages
