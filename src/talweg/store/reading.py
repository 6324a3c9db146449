"""Reading a checkpoint folder, whatever its index and its files disagree on. It writes nothing."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import filterfalse
from pathlib import Path

from talweg.store import files
from talweg.store.index import ROLES, Index, Record
from talweg.store.names import UNFINISHED, Chains, is_delta, is_part, part_of, step_of
from talweg.store.place import Place
from talweg.store.ranking import Candidate
from talweg.store.threads import side_by_side


def file_of(candidate: Candidate) -> str:
    return os.path.basename(candidate.path)


def found_files(place: Place, known: Index) -> dict[str, Record]:
    """Checkpoints that the index does not know, by falling step; not those of unfinished saves."""
    names, found = set(place.names()), {}
    for file in sorted(names - {*known.files, *known.evicted}, key=step_of, reverse=True):
        token = part_of(file, "owner") or part_of(file, "token")
        if token and f"{UNFINISHED}{token}" not in names:
            try:
                found[file] = Record(step_of(file), None, place.size(file), "")
            except FileNotFoundError:  # a link to nothing
                continue
    return found


def recovered(place: Place, mode: str) -> Index:
    """An index that keeps every checkpoint in the folder for good."""
    index = Index(mode)
    index.files = found_files(place, index)
    for file in filterfalse(is_part, index.files):
        index.names.setdefault(str(part_of(file, "name")), {"kept": []})["kept"].append(file)
    in_use = index.in_use()
    index.files = {file: record for file, record in index.files.items() if file in in_use}
    return index


@dataclass
class View:
    """The folder during one turn."""

    place: Place
    index: Index
    _found: dict[str, Record] = field(default_factory=dict)
    _damage: dict[str, str | None] = field(default_factory=dict)

    def _records(self) -> dict[str, Record]:
        return self.index.files | self._found

    @cached_property
    def _chains(self) -> Chains:
        return Chains(self._records())

    def _candidate(self, file: str, record: Record) -> Candidate:
        return Candidate(self.place.locate(file), record.step, record.score)

    def candidates(self, name: str, role: str) -> list[Candidate]:
        return [self._candidate(f, self.index.files[f]) for f in self.index.listed(name, role)]

    def newest_first(self, name: str) -> list[Candidate]:
        """Every file that a run could resume from, with or without a role."""
        self._found = found_files(self.place, self.index)
        vars(self).pop("_chains", None)
        records = self._records()
        by_role = [file for role in ("latest", "kept") for file in self.index.listed(name, role)]
        whole = filterfalse(is_part, records)
        own = [f for f in dict.fromkeys([*by_role, *whole]) if part_of(f, "name") == name]
        latest = self.index.listed(name, "latest")[:1]

        def rank(file: str) -> tuple[int, int]:
            step = records[file].step
            if latest and step > records[latest[0]].step:
                # If the index knows it, the steps have started anew since it was saved.
                return (0 if file in self._found else 3), -step
            return (1 if file in latest else 2), -step

        return [self._candidate(file, records[file]) for file in sorted(own, key=rank)]

    def is_unlisted(self, candidate: Candidate) -> bool:
        return file_of(candidate) not in self.index.files

    def may_be_adopted(self, candidate: Candidate) -> bool:
        """Whether its checksum, if it has one, may have been taken after it was damaged."""
        name = str(part_of(file_of(candidate), "name"))
        ranked = {f for role in ROLES if role != "kept" for f in self.index.listed(name, role)}
        return file_of(candidate) not in ranked

    def chain(self, candidate: Candidate) -> list[str]:
        return self._chains.of(file_of(candidate))

    def parts(self, candidate: Candidate) -> dict[int, Candidate]:
        """By the workers that have written them. There are none unless an array was sharded."""
        parts, records = self._chains.parts_of(file_of(candidate)), self._records()
        return {number: self._candidate(file, records[file]) for number, file in parts.items()}

    def fetch(self, candidate: Candidate) -> list[Path]:
        """Its base, and the deltas on that."""
        return list(map(self.place.fetch, self.chain(candidate)))

    def damage(self, candidate: Candidate, parts: Collection[int] | None = None) -> str | None:
        """What is wrong with its file, these or all of its parts, or what they rest on."""
        file = file_of(candidate)
        folders = (os.path.realpath(p) for p in (os.path.dirname(candidate.path), self.place.root))
        if file not in self._records() or len(set(folders)) > 1:
            return "this folder does not list it, or no longer does"
        own = [f for n, f in self._chains.parts_of(file).items() if parts is None or n in parts]
        chains = list(map(self._chains.of, (file, *own)))
        if broken := next((chain[0] for chain in chains if is_delta(chain[0])), None):
            return f"the file that {broken!r} rests on is gone"
        links = [link for chain in chains for link in reversed(chain)]
        # A base first, so that its deltas are checked beside it.
        unchecked = [link for link in reversed(links) if link not in self._damage]
        checks = (partial(self._damage_of, link) for link in unchecked)
        self._damage |= zip(unchecked, side_by_side(checks), strict=True)
        for link in links:
            if damage := self._damage[link]:
                return damage if link == file else f"it rests on {link!r}, and {damage}"
        return None

    def _damage_of(self, file: str) -> str | None:
        record = self._records()[file]
        try:
            path = self.place.fetch(file)
            if (size := path.stat().st_size) != record.size:
                return f"it has {size} bytes, not {record.size}"
            is_sound = not record.sha256 or files.sha256(path) == record.sha256
            return None if is_sound else "its checksum differs"
        except OSError as error:
            if not (self.place.has_lock or isinstance(error, FileNotFoundError)):
                raise  # a bucket that does not answer is no reason to fall back
            return f"it cannot be read ({error.strerror or 'it is gone'})"
