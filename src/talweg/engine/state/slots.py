"""Which weight each of an optimizer's variables belongs to."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from talweg._core.variables import name_of, path_of
from talweg.backend import Variable


class Owner(NamedTuple):
    """`weight` is a place among the weights, or None. `role` is the rest of the slot's name."""

    weight: int | None
    role: str


def owners_of(state: Sequence[Variable], weights: Sequence[Variable]) -> list[Owner]:
    """Keras and talweg both name a slot after its weight's path, and have no other link to it.

    Weights that share a path get their slots in order, if each has one.
    """
    places = defaultdict(list)
    for place, weight in enumerate(weights):
        places[path_of(weight).replace("/", "_").replace(":", "_")].append(place)

    def split(name: str) -> tuple[str, str]:
        path = name.rpartition("_")[0]
        while path and path not in places:
            path = path.rpartition("_")[0]
        return path, name.removeprefix(f"{path}_") if path else name

    names = [split(name_of(slot)) for slot in state]
    counts, seen, owners = Counter(names), Counter[tuple[str, str]](), []
    for path, role in names:
        sharing = places[path] if path else []
        is_clear = len(sharing) in (1, counts[path, role])
        owners.append(Owner(sharing[seen[path, role] % len(sharing)] if is_clear else None, role))
        seen[path, role] += 1
    return owners
