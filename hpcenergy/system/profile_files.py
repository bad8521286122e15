"""Where calibrations are kept, and how they are read and saved. docs/calibrate.md has the rules."""

from __future__ import annotations

import glob
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from hpcenergy.errors import Error
from hpcenergy.system import output_files, site_config

_Profile = TypeVar("_Profile", bound=Mapping[str, object])

#: The names that ``output_files.move_aside`` gives to STEM.json: a number, and for a moment 12 hex digits.
_NUMBERED = re.compile(r"(?P<stem>[a-z0-9-]+)\.([1-9][0-9]*|[0-9a-f]{12})\.json")


def is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e5


class ProfileFiles(Generic[_Profile]):
    """The profiles of one kind of hardware."""

    def __init__(
        self,
        folder: str,
        command: str,
        fault: Callable[[object], str | None],
        name: Callable[[_Profile], str],
    ) -> None:
        """``fault`` says what is wrong with a file's content. Of profiles with one ``name``, one counts."""
        self._folder, self._command, self._fault, self._name = folder, command, fault, name

    @property
    def _user_folder(self) -> str:
        return os.path.join(site_config.user_folder(), self._folder)

    def read(self, path: str) -> _Profile:
        """Read a profile. Raise Error if it is damaged."""
        fault: str | None
        try:
            with open(path, encoding="utf-8-sig") as file:
                profile: _Profile = json.load(file)
            json.dumps(profile, allow_nan=False)  # It goes into job files, which hold strict JSON.
        except OSError as error:
            fault = f"cannot be read: {error.strerror}"
        except (ValueError, RecursionError):
            fault = "is not valid JSON"
        else:
            fault = self._fault(profile)
        if fault:
            raise Error(f"the profile {path} {fault}; remove it, and run {self._command} for a new one")
        return profile

    def _file_stem(self, profile: _Profile) -> str:
        """Make the name, without ".json", under which ``save`` keeps a profile."""
        return re.sub(r"[^a-z0-9]+", "-", self._name(profile).lower()).strip("-") or "gpu"

    def _was_set_aside(self, path: str) -> bool:
        """Tell whether a file is an older profile that ``save`` renamed.

        The name alone does not tell, since a user may call a profile rtx.4090.json.
        """
        folder, name = os.path.split(path)
        numbered = _NUMBERED.fullmatch(name)
        if not numbered:
            return False
        try:
            return self._file_stem(self.read(path)) == numbered["stem"]
        except Error:
            # Its model is unknown, so go by the file that replaced it. Or a save has just renamed it again.
            is_replaced = os.path.exists(os.path.join(folder, f"{numbered['stem']}.json"))
            return is_replaced or not os.path.lexists(path)

    def load(self, skip_damaged: bool = False) -> dict[str, _Profile]:
        """Read the installed profiles, by name.

        The user's outrank the installation's, which outrank the machine's.
        """
        found = {}
        for root in ("/etc/hpcenergy", f"{sys.prefix}/etc/hpcenergy", site_config.user_folder()):
            paths = glob.glob(os.path.join(glob.escape(root), self._folder, "*.json"))
            for path in sorted(path for path in paths if not self._was_set_aside(path)):
                try:
                    profile = self.read(path)
                except Error:
                    if not skip_damaged:
                        raise
                else:
                    found[self._name(profile)] = profile
        return found

    def _unwritable(self) -> Error:
        return Error(f"cannot write to {self._user_folder}; set XDG_CONFIG_HOME to a writable folder")

    def check_writable(self) -> None:
        """Raise Error unless a profile can be saved."""
        try:
            os.makedirs(self._user_folder, exist_ok=True)
            output_files.check_writable(os.path.join(self._user_folder, "trial"))
        except (OSError, Error):
            raise self._unwritable() from None

    def save(self, profile: _Profile) -> tuple[str, str | None]:
        """Save a profile among the user's. Return its path, and the new name of one that it replaced."""
        path = os.path.join(self._user_folder, f"{self._file_stem(profile)}.json")
        try:
            os.makedirs(self._user_folder, exist_ok=True)
            with output_files.draft_of(path) as draft:
                with open(draft, "w") as file:
                    print(json.dumps(profile, indent=2, allow_nan=False), file=file)
                return path, output_files.put_in_place(draft, path)
        except (OSError, Error):
            raise self._unwritable() from None
