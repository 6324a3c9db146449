"""Finding a sound checkpoint, and opening its files."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from talweg.store.files import CheckpointError
from talweg.store.formats import tiles
from talweg.store.formats.contents import Contents
from talweg.store.formats.delta_file import Chain
from talweg.store.formats.keras_file import manifest_of
from talweg.store.ranking import Candidate
from talweg.store.reading import View, file_of
from talweg.store.team import Team


class Opened:
    """A checkpoint, open for reading until it is closed.

    The workers share out the checking of its parts. Each opens another's part only if it needs
    some of those rows.

    Attributes:
        chains: Of the files that are open: the main one under None, and parts by their numbers.

    Raises:
        ValueError: If a file is damaged.
    """

    def __init__(self, view: View, candidate: Candidate, team: Team) -> None:
        self.candidate, self._view, self._parts = candidate, view, view.parts(candidate)
        own = [number for number in self._parts if number % team.size == team.rank]
        if damage := view.damage(candidate, own):
            raise ValueError(damage)
        self.chains: dict[int | None, Chain] = {}
        self._open_files, thoroughly = ExitStack(), view.may_be_adopted(candidate)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            main = self._open(None, candidate, thoroughly)
            if lost := tiles.parts_needed_by(main) - self._parts.keys():
                raise ValueError(f"its part {min(lost)} is gone")
            for number in own:
                self._open(number, self._parts[number], thoroughly)
            self.contents = tiles.joined(main, self._part)
            on_failure.pop_all()

    def close(self) -> None:
        self._open_files.close()

    def _open(self, number: int | None, candidate: Candidate, thoroughly: bool) -> Contents:
        chain = self.chains[number] = Chain(self._view.fetch(candidate), thoroughly)
        self._open_files.callback(chain.close)
        return chain.contents

    def _part(self, number: int) -> Contents:
        if number not in self.chains:
            with self._view.place.visit():
                self._open(number, self._parts[number], thoroughly=False)
        return self.chains[number].contents


def _opened_or_damage(view: View, candidate: Candidate, team: Team) -> Opened | str:
    """The same kind of answer in every worker."""
    with ExitStack() as on_damage:
        try:
            on_damage.callback((result := Opened(view, candidate, team)).close)
            damage = None
        except ValueError as error:
            damage = str(error)
        if found := next(filter(None, team.gather(damage)), None):
            return found
        on_damage.pop_all()
        return result


def _lacks_optimizer(view: View, candidate: Candidate) -> bool:
    """At a glance, as there may be hundreds. Damage is left for the full check to report."""
    try:
        return manifest_of(view.place.fetch(file_of(candidate)))["optimizer"] is None
    except Exception:
        return False


def opened(view: View, candidate: Candidate, team: Team | None = None) -> Opened:
    if not isinstance(candidate, Candidate):
        raise TypeError(f"Expected a `Candidate`, such as `best()[0]`. Received: {candidate!r}")
    result = _opened_or_damage(view, candidate, team or Team())
    if isinstance(result, str):
        raise CheckpointError(f"The checkpoint {candidate.path!r} cannot be loaded: {result}.")
    return result


def newest(view: View, name: str, report: Callable[[str], None], team: Team) -> Opened | None:
    """The newest that is sound. One of weights alone comes last, unless it is the latest."""
    candidates, latest = view.newest_first(name), view.candidates(name, "latest")
    seen = team.gather(list(map(file_of, candidates)))
    if any(files != seen[0] for files in seen):
        raise CheckpointError(
            f"The workers see different checkpoints in {view.place.root!r}: {list(map(len, seen))} "
            "of them. Give all the same folder, on a shared disk or in a bucket."
        )
    weights_alone: list[Candidate] = []
    for candidate in candidates:
        lacks_optimizer = partial(_lacks_optimizer, view, candidate)
        if len(weights_alone) > 0 and team.first(lacks_optimizer):
            continue
        result = _opened_or_damage(view, candidate, team)
        if isinstance(result, str):
            report(f"The checkpoint {candidate.path!r} is damaged and skipped: {result}.")
        elif result.contents.manifest["optimizer"] is None and candidate not in latest:
            weights_alone.append(candidate)
            result.close()
        else:
            if view.is_unlisted(candidate):
                report(f"Going on from {candidate.path!r}, which the index does not list.")
            return result
    if weights_alone:
        return opened(view, weights_alone[0], team)
    if candidates:
        raise CheckpointError(f"Every checkpoint of {name!r} in {view.place.root!r} is damaged.")
    return None
