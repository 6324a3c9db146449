"""Finding a sound checkpoint, and opening its files."""

from collections.abc import Callable

from talweg.store.files import CheckpointError
from talweg.store.formats.delta_file import Chain
from talweg.store.formats.keras_file import manifest_of
from talweg.store.ranking import Candidate
from talweg.store.reading import View, file_of


def _chain_or_damage(view: View, candidate: Candidate) -> Chain | str:
    try:
        return view.damage(candidate) or Chain(
            view.fetch(candidate), thoroughly=view.may_be_adopted(candidate)
        )
    except ValueError as error:
        return str(error)


def _lacks_optimizer(view: View, candidate: Candidate) -> bool:
    """At a glance, as there may be hundreds. Damage is left for the full check to report."""
    try:
        return manifest_of(view.place.fetch(file_of(candidate)))["optimizer"] is None
    except Exception:
        return False


def opened(view: View, candidate: Candidate) -> Chain:
    if not isinstance(candidate, Candidate):
        raise TypeError(f"Expected a `Candidate`, such as `best()[0]`. Received: {candidate!r}")
    chain = _chain_or_damage(view, candidate)
    if isinstance(chain, str):
        raise CheckpointError(f"The checkpoint {candidate.path!r} cannot be loaded: {chain}.")
    return chain


def newest(view: View, name: str, report: Callable[[str], None]) -> tuple[Candidate, Chain] | None:
    """The newest that is sound. One of weights alone comes last, unless it is the latest."""
    candidates, latest = view.newest_first(name), view.candidates(name, "latest")
    weights_alone: list[Candidate] = []
    for candidate in candidates:
        if weights_alone and _lacks_optimizer(view, candidate):
            continue
        chain = _chain_or_damage(view, candidate)
        if isinstance(chain, str):
            report(f"The checkpoint {candidate.path!r} is damaged and skipped: {chain}.")
        elif chain.contents.manifest["optimizer"] is None and candidate not in latest:
            weights_alone.append(candidate)
            chain.close()
        else:
            if view.is_unlisted(candidate):
                report(f"Going on from {candidate.path!r}, which the index does not list.")
            return candidate, chain
    if weights_alone:
        return weights_alone[0], opened(view, weights_alone[0])
    if candidates:
        raise CheckpointError(f"Every checkpoint of {name!r} in {view.place.root!r} is damaged.")
    return None
