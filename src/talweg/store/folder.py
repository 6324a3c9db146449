"""Changing a checkpoint folder such that a kill at any instant leaves it whole."""

import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from talweg.store import files
from talweg.store.files import CheckpointError
from talweg.store.index import FILE_NAME, INDEX_NAME, NAME, ROLES, DamagedIndexError, Index, Record
from talweg.store.ranking import Candidate, Policy

_TEMPORARY = ".talweg-tmp-"


def _token() -> str:
    return secrets.token_hex(6)


class Folder:
    """Every operation locks the folder and reads the index afresh, as others may write too."""

    def __init__(self, path: Path, policy: Policy, report: Callable[[str], None]) -> None:
        self.path = path.absolute()
        self.policy = policy
        self._report = report
        self._mode = "custom" if policy.compare_fn else policy.mode
        self._lock = FileLock(self.path / ".talweg-lock")
        if not self.path.is_dir():
            with self._explaining("create"):
                self.path.mkdir(parents=True, exist_ok=True)
                files.sync(self.path.parent)
        with self.reading() as index, suppress(OSError):  # a read-only folder can still be read
            if self._lock.is_locked:
                self._sweep(index)

    @contextmanager
    def _explaining(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            explained = CheckpointError(
                f"Could not {verb} {str(self.path)!r}: {error}. Its checkpoints are as they were."
            )
            explained.errno = error.errno
            raise explained from error

    @contextmanager
    def reading(self) -> Iterator[Index]:
        """The index, whose files no writer evicts during the block."""
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(self._lock)
            yield self._index()

    def _index(self) -> Index:
        try:
            index = Index.read(self.path)
        except FileNotFoundError:
            return self._recovered("missing")
        except DamagedIndexError:
            return self._recovered("damaged")
        if index.mode != self._mode:
            raise ValueError(
                f"{str(self.path)!r} ranks its checkpoints by mode={index.mode!r}. "
                f"Received: mode={self._mode!r} ('custom' stands for a `compare_fn`)"
            )
        return index

    def _recovered(self, state: str) -> Index:
        """A new index that keeps every checkpoint in the folder for good."""
        index = Index(self._mode)
        found = [
            (FILE_NAME.fullmatch(p.name), p) for p in self.path.iterdir() if not p.is_symlink()
        ]
        by_step = sorted((int(m["step"]), p.stat().st_mtime, m["name"], p) for m, p in found if m)
        for step, _, name, path in reversed(by_step):
            index.files[path.name] = Record(step, None, path.stat().st_size, files.sha256(path))
            index.names.setdefault(name, {"kept": []})["kept"].append(path.name)
        if index.files or state == "damaged":
            self._report(
                f"The index of {str(self.path)!r} is {state}. Its {len(index.files)} checkpoints "
                "are now listed as kept, without their scores, and will never be evicted."
            )
        with suppress(OSError):
            if self._lock.is_locked:
                if state == "damaged":
                    shutil.copyfile(self.path / INDEX_NAME, self.path / f"{INDEX_NAME}.{_token()}")
                self._commit(index)
        return index

    def _commit(self, index: Index) -> None:
        temporary = self.path / f"{_TEMPORARY}{_token()}.json"
        temporary.write_text(index.dumps(), encoding="utf-8")
        files.publish(temporary, self.path / INDEX_NAME)

    def _sweep(self, index: Index) -> None:
        """Delete what is evicted, and what an unfinished save left behind."""
        for evicted in index.evicted:
            (self.path / evicted).unlink(missing_ok=True)
        for leftover in self.path.glob(f"{_TEMPORARY}*"):
            if leftover.is_symlink() or not leftover.is_dir():
                leftover.unlink()
                continue
            # The temporary folder outlives the commit, and so marks an unlisted file as ours.
            token = leftover.name.removeprefix(_TEMPORARY)
            for path in self.path.iterdir():
                match = FILE_NAME.fullmatch(path.name)
                if match and match["token"] == token and path.name not in index.files:
                    path.unlink()
            shutil.rmtree(leftover)

    def candidates(self, index: Index, name: str, role: str) -> list[Candidate]:
        return [
            Candidate(str(self.path / path), index.files[path].step, index.files[path].score)
            for path in index.listed(name, role)
        ]

    def damage(self, index: Index, candidate: Candidate) -> str | None:
        path = Path(candidate.path)
        record = index.files.get(path.name)
        if record is None or path.absolute().parent.resolve() != self.path.resolve():
            return "this folder does not list it, or no longer does"
        return files.damage(path, record.size, record.sha256)

    def offer(
        self,
        name: str,
        step: int,
        score: float | None,
        roles: Collection[str],
        suffix: str,
        write: Callable[[Path], None],
        same_as: str | None = None,
    ) -> Candidate | None:
        """Save in the roles that would keep it, if any.

        `same_as` is a file known to hold the same content; if it is still listed, it is reused.
        """
        if not isinstance(name, str) or not NAME.fullmatch(name):
            raise ValueError(
                "`name` must be 1 to 100 characters without `/`, `\\` or `:`, and not start with "
                f"a dot. Received: name={name!r}"
            )
        with self._explaining("save to"), self._lock:
            before, token = self._index(), _token()
            path = self.path / f"{name}-{step:08d}-{token}{suffix}"
            if same_as and Path(same_as).name in before.files:
                path = Path(same_as)
            new = Candidate(str(path), step, score)
            old_lists = {role: self.candidates(before, name, role) for role in ROLES}
            lists = self.policy.after(old_lists, new, roles)
            is_kept = any(c is new for candidates in lists.values() for c in candidates)
            if lists == old_lists:
                return new if is_kept else None
            records = dict(before.files)
            try:
                if is_kept and path.name not in records:
                    records[path.name] = self._write(new, token, write)
                elif any(c is new for c in lists["best"]):
                    records[path.name] = replace(records[path.name], score=score)
                names = {role: [Path(c.path).name for c in lists[role]] for role in ROLES}
                after = self._evicting(before, records, before.names | {name: names})
                self._commit_or_restore(after, before)
            except BaseException:
                with suppress(OSError):
                    self._sweep(replace(self._index(), evicted=[]))
                raise
            try:
                self._sweep(after)
            except OSError as error:
                self._report(f"Saved, but an old file stays until the next save: {error}")
            return new if is_kept else None

    def _write(self, new: Candidate, token: str, write: Callable[[Path], None]) -> Record:
        path = Path(new.path)
        temporary = self.path / f"{_TEMPORARY}{token}" / path.name
        temporary.parent.mkdir()
        write(temporary)
        return Record(new.step, new.score, temporary.stat().st_size, files.publish(temporary, path))

    def _evicting(
        self, before: Index, records: dict[str, Record], names: dict[str, dict[str, list[str]]]
    ) -> Index:
        after = Index(before.mode, names=names)
        in_use = after.in_use()
        after.files = {path: record for path, record in records.items() if path in in_use}
        overdue = [path for path in before.evicted if (self.path / path).exists()]
        after.evicted = overdue + [path for path in records if path not in in_use]
        return after

    def _commit_or_restore(self, after: Index, before: Index) -> None:
        try:
            self._commit(after)
        except OSError:
            with suppress(OSError):  # it may have been renamed, and only its sync have failed
                self._commit(before)
            raise
