"""Changing a checkpoint folder such that a kill at any instant leaves it whole."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType

from talweg.store import files
from talweg.store.files import CheckpointError
from talweg.store.index import ROLES, DamagedIndexError, Index, Record
from talweg.store.names import INDEX_NAME, NAME, UNFINISHED, Chains, is_delta, new_token, part_of
from talweg.store.place import place_at
from talweg.store.ranking import Candidate, Lists, Policy
from talweg.store.reading import View, file_of, recovered

_SECOND_WRITER = (
    "another process has saved there meanwhile, and no lock keeps the two apart. Give each run "
    "a folder of its own, or take this one over with `resume`"
)


def stored_mode(location: str | os.PathLike[str]) -> str | None:
    """Whether a folder's checkpoints are ranked by "min" or by "max", if by either."""
    place = place_at(location)
    try:
        index = Index.loads(place.read(INDEX_NAME), place.locate(INDEX_NAME))
    except (OSError, DamagedIndexError):  # opening the folder reports it
        return None
    return index.mode if index.files and index.mode != "custom" else None


@dataclass(frozen=True)
class Parts:
    """Those that workers have written for the checkpoint with this token, and that wait for it."""

    token: str = field(default_factory=new_token)
    records: dict[str, Record] = field(default_factory=dict)


class Folder:
    """Every operation takes a turn and reads the index afresh, as others may write too."""

    _outdated: Mapping[str, int] = MappingProxyType({})

    def __init__(
        self, location: str | os.PathLike[str], policy: Policy, report: Callable[[str], None]
    ) -> None:
        self.place, self.policy = place_at(location), policy
        self._report, self._reported = report, set[str]()
        self._mode = "custom" if policy.compare_fn else policy.mode
        self._expected: list[bytes | None] = []  # the index as this writer left or resumed it
        with self._explaining("create"):
            self.place.create()
        with self.reading():
            pass  # so that another mode or version is refused at once

    def rank_by(self, mode: str) -> None:
        """Take another mode, which is refused if the folder's checkpoints have a different one."""
        self.policy, self._mode = replace(self.policy, mode=mode), mode
        with self.reading():
            pass

    def rank_anew_after(self, step: int | None, name: str = "model") -> None:
        """The best up to this step are no rivals: they leave with the next save that is ranked."""
        self._outdated = {} if step is None else {name: step}

    def _is_outdated(self, name: str, step: int) -> bool:
        return step <= self._outdated.get(name, -1)

    def _has_only_outdated_ranks(self, index: Index) -> bool:
        """Then another mode mixes nothing up."""
        best = [(name, index.files[f]) for name in index.names for f in index.listed(name, "best")]
        return bool(self._outdated) and all(self._is_outdated(n, each.step) for n, each in best)

    @contextmanager
    def _explaining(self, verb: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except OSError as error:
            explained = CheckpointError(
                f"Could not {verb} {self.place.root!r}: {error}. Its checkpoints are as they were."
            )
            explained.errno = error.errno
            raise explained from error

    @contextmanager
    def reading(self, to_go_on: bool = False, takes_lock: bool = True) -> Iterator[View]:
        """A view, whose files no writer that sees the lock evicts during the block.

        `to_go_on` says that this process takes the folder over from whoever wrote it.
        """
        turn = self.place.turn(to_write=False) if takes_lock else self.place.visit()
        with self._explaining("read"), turn:
            text = self._index_text()
            if to_go_on:
                self._expected = [text]
            yield View(self.place, self._parsed(text)[0])

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._explaining("save to"), self.place.turn(to_write=True):
            yield

    def _index_text(self) -> bytes | None:
        try:
            return self.place.read(INDEX_NAME)
        except FileNotFoundError:
            return None

    def _parsed(self, text: bytes | None) -> tuple[Index, bool]:
        """The index, and whether it had to be recovered."""
        try:
            if text is None:
                return self._recovered("missing"), True
            index = Index.loads(text, self.place.locate(INDEX_NAME))
        except DamagedIndexError:
            return self._recovered("damaged"), True
        if index.files and index.mode != self._mode and not self._has_only_outdated_ranks(index):
            raise ValueError(
                f"{self.place.root!r} ranks its checkpoints by mode={index.mode!r}. "
                f"Received: mode={self._mode!r} ('custom' stands for a `compare_fn`)"
            )
        return replace(index, mode=self._mode), False

    def _recovered(self, state: str) -> Index:
        index = recovered(self.place, self._mode)
        count = sum(len(index.listed(name, "kept")) for name in index.names)
        message = (
            f"The index of {self.place.root!r} is {state}. Its {count} checkpoints "
            "are now listed as kept, without their scores, and will never be evicted."
        )
        if (index.files or state == "damaged") and message not in self._reported:
            self._reported.add(message)
            self._report(message)
        return index

    def _index_to_write_on(self) -> tuple[Index, bytes | None]:
        text = self._index_text()
        if not self.place.has_lock and self._expected and text not in self._expected:
            raise OSError(_SECOND_WRITER)
        index, is_recovered = self._parsed(text)
        if is_recovered:
            if text is not None:
                self.place.write(f"{INDEX_NAME}.{new_token()}", text.decode(errors="replace"))
            for file, record in index.files.items():
                index.files[file] = replace(record, sha256=files.sha256(self.place.fetch(file)))
            text = self._commit(index)
        return index, text

    def _commit(self, index: Index) -> bytes:
        text = index.dumps()
        self._expected.append(text.encode())  # a write that fails may have arrived all the same
        self.place.write(INDEX_NAME, text)
        self._expected = [text.encode()]
        return text.encode()

    def _sweep(self, index: Index) -> None:
        """Delete what is evicted, and what unfinished saves have left."""
        names = self.place.names()
        for evicted in set(index.evicted).intersection(names):
            self.place.remove(evicted)
        for mark in (name for name in names if name.startswith(UNFINISHED)):
            self._clear(mark.removeprefix(UNFINISHED), index, names)

    def _clear(self, token: str, index: Index, names: list[str]) -> None:
        """A save's mark outlives its commit, and so shows that an unlisted file is ours."""
        for name in set(names) - set(index.files):
            if token in (part_of(name, "token"), part_of(name, "owner")):
                self.place.remove(name)
        self.place.remove(UNFINISHED + token)

    def _lists(self, index: Index, name: str) -> Lists:
        if not isinstance(name, str) or not NAME.fullmatch(name):
            raise ValueError(
                "`name` must be 1 to 100 characters without `/`, `\\` or `:`, and not start with "
                f"a dot. Received: name={name!r}"
            )
        return {role: View(self.place, index).candidates(name, role) for role in ROLES}

    def _rivals(self, index: Index, name: str, step: int, roles: Collection[str]) -> Lists:
        """A step is done again if its checkpoint is damaged, which must not keep its rank then."""
        lists, view = self._lists(index, name), View(self.place, index)
        if "best" not in roles:
            return lists
        current = (c for c in lists["best"] if not self._is_outdated(name, c.step))
        return lists | {"best": [c for c in current if c.step != step or not view.damage(c)]}

    def roles_that_keep(
        self, name: str, step: int, score: float | None, roles: Collection[str]
    ) -> list[str]:
        with self.reading() as view:
            before = self._rivals(view.index, name, step, roles)
        new = Candidate(self.place.locate(f"{name}-{step:08d}"), step, score)
        after = self.policy.after(before, new, roles)
        return [role for role in roles if any(candidate is new for candidate in after[role])]

    def lists(self, candidate: Candidate) -> bool:
        with self.reading() as view:
            return not view.is_unlisted(candidate)

    @contextmanager
    def awaiting_parts(self) -> Iterator[Parts]:
        """The first worker's turn. Parts that no `offer` within it commits are deleted."""
        with self.writing():
            self._make_room(self._index_to_write_on()[0])
            self.place.begin((parts := Parts()).token)
            try:
                yield parts
            finally:
                self._give_up(parts.token)

    def put_part(
        self,
        parts: Parts,
        name: str,
        step: int,
        number: int,
        suffix: str,
        write: Callable[[Path], None],
    ) -> Candidate:
        """Any worker may, while the first is `awaiting_parts`."""
        file = f"{name}-{step:08d}-{new_token()}.part-{number}-of-{parts.token}{suffix}"
        new = Candidate(self.place.locate(file), step, None)
        with self._explaining("save to"), self.place.visit():
            parts.records[file] = self._write(new, parts.token, write)
        return new

    def offer(
        self,
        name: str,
        step: int,
        score: float | None,
        roles: Collection[str],
        suffix: str,
        write: Callable[[Path], None],
        same_as: str | None = None,
        parts: Parts | None = None,
    ) -> Candidate | None:
        """Save in the roles that would keep it, if any.

        `same_as` is a file known to hold the same content; if it is still listed, it is reused.
        """
        with self.writing():
            (before, text), token = self._index_to_write_on(), (parts or Parts()).token
            old_lists, file = self._lists(before, name), f"{name}-{step:08d}-{token}{suffix}"
            if same_as and os.path.basename(same_as) in before.files:
                file = os.path.basename(same_as)
            new = Candidate(self.place.locate(file), step, score)
            lists = self.policy.after(self._rivals(before, name, step, roles), new, roles)
            if lists == old_lists:
                return new if _holds(lists, new) else None
            if parts is None:
                self._make_room(before)
            records = dict(before.files)
            try:
                if _holds(lists, new) and file not in records:
                    records |= parts.records if parts else {}
                    self._check_needs_of(file, records, before)
                    records[file] = self._write(new, token, write)
                elif any(candidate is new for candidate in lists["best"]):
                    records[file] = replace(records[file], score=score)
                names = {role: list(map(file_of, lists[role])) for role in ROLES}
                after = self._evicting(before, records, before.names | {name: names})
                if self._index_text() != text:
                    raise OSError(_SECOND_WRITER)
                self._commit_or_restore(after, before)
            except BaseException:
                self._give_up(token)
                raise
            try:
                self._sweep(after)
            except OSError as error:
                self._report(f"Saved, but an old file stays until the next save: {error}")
            return new if _holds(lists, new) else None

    def _make_room(self, index: Index) -> None:
        if self.place.has_lock:
            with suppress(OSError):
                self._sweep(index)

    def _give_up(self, token: str) -> None:
        with suppress(OSError, ValueError):
            self._clear(token, self._parsed(self._index_text())[0], self.place.names())

    def _check_needs_of(self, file: str, records: dict[str, Record], before: Index) -> None:
        chains, parts = Chains(records), records.keys() - before.files.keys()
        if any(is_delta(chains.of(each)[0]) for each in (file, *parts)):
            raise OSError("another writer has evicted the checkpoint that this one was to rest on")
        if parts and (unseen := parts - set(self.place.names())):
            raise OSError(
                f"the first worker does not see {min(unseen)!r}. Give all workers the same folder, "
                "on a shared disk or in a bucket"
            )

    def _write(self, new: Candidate, token: str, write: Callable[[Path], None]) -> Record:
        file = file_of(new)
        written = self.place.begin(token) / file
        write(written)
        size, checksum = written.stat().st_size, self.place.publish(written)
        if (arrived := self.place.size(file)) != size:
            raise OSError(f"{arrived} of the file's {size} bytes arrived")
        return Record(new.step, new.score, size, checksum)

    def _evicting(
        self, before: Index, records: dict[str, Record], names: dict[str, dict[str, list[str]]]
    ) -> Index:
        after = Index(before.mode, records, names)
        in_use = after.in_use()
        after.files = {path: record for path, record in records.items() if path in in_use}
        present = set(self.place.names() if before.evicted else ())
        overdue = [path for path in before.evicted if path in present]
        after.evicted = overdue + [path for path in records if path not in in_use]
        return after

    def _commit_or_restore(self, after: Index, before: Index) -> None:
        try:
            self._commit(after)
        except OSError:
            with suppress(OSError):  # it may have been renamed, and only its sync have failed
                self._commit(before)
            raise


def _holds(lists: Lists, new: Candidate) -> bool:
    return any(candidate is new for candidates in lists.values() for candidate in candidates)
