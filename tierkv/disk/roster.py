"""What the folders of a tier know of one another, so that one that was away brings back nothing that was deleted."""

import logging
import os
import secrets
from collections.abc import Iterable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

from tierkv.disk.folder import Folder

_log = logging.getLogger("tierkv")
_MOST_REMEMBERED = 256


class Missed(IntEnum):
    """What a folder has not been told of. It must give up its pins, or all that it has."""

    NOTHING = 0
    PINS = 1
    DELETIONS = 2


def _mount_of(path: Path) -> str:
    real = Path(os.path.realpath(path))
    return str(next(place for place in (real, *real.parents) if os.path.ismount(place)))


def _table(folder: Folder, name: str, kind: type) -> dict[str, Any]:
    table = folder.roster.get(name)
    return {key: value for key, value in table.items() if type(value) is kind} if isinstance(table, dict) else {}


def is_unmounted(path: Path, others: Iterable[Folder]) -> bool:
    """Whether a folder that is not there lay on a file system that is not there either."""
    mounts = (_table(folder, "mounts", str).get(str(path)) for folder in others)
    return any(mount and not os.path.ismount(mount) for mount in mounts)


class Roster:
    """Each folder's marker has its own id and a copy of the rest."""

    def __init__(self) -> None:
        self._missed: dict[str, int] = {}  # Of each folder that has been part of the tier, by its id or its path.
        self._mounts: dict[str, str] = {}
        self._ids: dict[Folder, str] = {}
        self._owed: dict[Folder, int] = {}

    def admit(self, folders: Sequence[Folder]) -> "Roster":
        """What these folders know, to be joined to this once they are in use."""
        news = Roster()
        tables = {folder: _table(folder, "missed", int) for folder in folders}
        for folder, table in tables.items():
            news._mounts |= _table(folder, "mounts", str)
            for name, missed in table.items():
                news._missed[name] = max(missed, news._missed.get(name, 0))
        ids = {folder: str(folder.roster.get("id", "")) for folder in folders}
        notes = {ids[folder]: table for folder, table in tables.items()} | dict.fromkeys(
            self._ids.values(), self._missed
        )
        for folder, name in ids.items():
            missed = max(news._missed.get(name, 0), self._missed.get(name, 0))
            # Those that it has never met know it only by its path. They cannot have released its pins.
            strangers = (table for other, table in notes.items() if other not in tables[folder])
            if any(table.get(str(folder.path)) == Missed.DELETIONS for table in strangers):
                missed = Missed.DELETIONS
            # If two went on apart, neither has all the pins.
            has_own_pins = any(tables[folder].get(other) for other in ids.values() if other != name)
            news._owed[folder] = Missed.NOTHING if missed == Missed.PINS and has_own_pins else missed
            is_taken = name in self._ids.values() or name in news._ids.values()  # As by a copy of a folder.
            # One that catches up takes a new id, since a folder that is absent now may still have a note of the old.
            news._ids[folder] = name if name and not (is_taken or missed) else secrets.token_hex(8)
            news._mounts[str(folder.path)] = _mount_of(folder.path)
        news._missed |= dict.fromkeys(news._ids.values(), Missed.NOTHING)
        return news

    def catch_up(self, folder: Folder) -> None:
        """Rids an admitted folder of what was undone while it was away. It must come before the folder is read."""
        if self._owed[folder] >= Missed.DELETIONS and folder.shard_numbers():
            _log.warning("%s was away while blocks were deleted. It is emptied, or they would return.", folder.path)
        if self._owed[folder] > Missed.NOTHING:
            folder.empty(pins_only=self._owed[folder] == Missed.PINS)

    def leave_out(self, path: Path) -> None:
        """A listed folder could not be opened."""
        self._ids = {folder: name for folder, name in self._ids.items() if folder.path != path}
        self._missed.setdefault(str(path), Missed.NOTHING)

    def join(self, news: "Roster") -> None:
        for name, missed in news._missed.items():
            if name in news._ids.values():
                self._missed[name] = missed
            elif name not in self._ids.values():
                self._missed[name] = max(missed, self._missed.get(name, 0))
        self._ids |= news._ids
        self._mounts |= news._mounts
        for folder in news._ids:
            self._missed.pop(str(folder.path), None)
        for name in self.absent()[:-_MOST_REMEMBERED]:
            del self._missed[name]

    def absent(self) -> list[str]:
        present = set(self._ids.values())
        return [name for name in self._missed if name not in present]

    def mark(self, missed: Missed, folders: Iterable[Folder]) -> None:
        """These folders have missed something, and so have all that are absent. One may not have saved its id."""
        names = (name for folder in folders for name in (self._ids[folder], str(folder.path)))
        for name in (*self.absent(), *names):
            self._missed[name] = max(missed, self._missed.get(name, 0))

    def clear(self, folders: Iterable[Folder]) -> None:
        for folder in folders:
            self._missed[self._ids[folder]] = Missed.NOTHING
            self._missed.pop(str(folder.path), None)

    def renew(self, folder: Folder) -> None:
        """A folder was made again. The old one may only have been moved away, so it counts as absent."""
        self._ids[folder] = name = secrets.token_hex(8)
        self._missed[name] = Missed.NOTHING

    def entry(self, folder: Folder) -> dict[str, Any]:
        """For a folder's marker. One that has always been alone needs none."""
        if len(self._missed) < 2:
            return {}
        mounts = {path: mount for path, mount in self._mounts.items() if mount != "/"}
        return {"id": self._ids[folder], "missed": dict(self._missed), "mounts": mounts}
