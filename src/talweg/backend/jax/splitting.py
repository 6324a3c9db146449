"""Cutting a traced function of many variables into pieces that do not depend on each other.

XLA's time to compile one loop grows with the square of the number of tensors in it.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from talweg.backend.protocol import Tensor

_TENSORS_A_PIECE = 100


class Piece(NamedTuple):
    """Some of the function's equations, and the places in its state that they write."""

    equations: list[Any]
    places: list[int]


class Split:
    """Of a function from a list of state to the new one.

    Attributes:
        shared: Computes the scalars that no tensor of the state goes into, such as the rate.
        pieces: The rest. Each needs only the inputs, and what `shared` gives.
    """

    def __init__(self, traced: Any, state: Sequence[Tensor]) -> None:
        self._jaxpr = jaxpr = traced.jaxpr
        self._known = dict(zip(jaxpr.constvars, traced.consts, strict=True))
        self._known |= dict(zip(jaxpr.invars, state, strict=True))
        tensors = {var for var in jaxpr.invars if var.aval.shape}
        shared, rest = _shared_and_rest(jaxpr.eqns, tensors)
        given = {var for equation in shared for var in equation.outvars}
        pairs = enumerate(zip(jaxpr.invars, jaxpr.outvars, strict=True))
        written = [place for place, (old, new) in pairs if new is not old]
        is_shared = {
            p: not jaxpr.invars[p].aval.shape and _is_in(jaxpr.outvars[p], given) for p in written
        }
        self.shared = Piece(shared, [place for place in written if is_shared[place]])
        self.pieces = list(self._cut(rest, [p for p in written if not is_shared[p]], tensors))

    def _cut(self, equations: list[Any], places: list[int], tensors: set[Any]) -> Iterator[Piece]:
        jaxpr, groups = self._jaxpr, _Groups()
        links = tensors | {var for equation in equations for var in equation.outvars}
        for equation in equations:
            groups.join(*equation.outvars, *(v for v in equation.invars if _is_in(v, links)))
        for place in places:
            if _is_in(jaxpr.outvars[place], links):
                groups.join(jaxpr.invars[place], jaxpr.outvars[place])
        found: dict[Any, Piece] = {}
        for place in places:
            found.setdefault(groups.of(jaxpr.invars[place]), Piece([], [])).places.append(place)
        for equation in equations:
            if equation.outvars and (group := groups.of(equation.outvars[0])) in found:
                found[group].equations.append(equation)
        piece = Piece([], [])
        for part in found.values():
            piece = Piece(piece.equations + part.equations, piece.places + part.places)
            if len(piece.places) >= _TENSORS_A_PIECE:
                yield piece
                piece = Piece([], [])
        if piece.places:
            yield piece

    def run_shared(self) -> list[Tensor]:
        """The new values at `shared.places`. Call it before `run`."""
        wanted = [var for equation in self.shared.equations for var in equation.outvars]
        values = self._evaluate(self.shared.equations, wanted, self._known)
        self._known |= dict(zip(wanted, values, strict=True))
        return [self._known[self._jaxpr.outvars[place]] for place in self.shared.places]

    def run(self, piece: Piece, old: Sequence[Tensor]) -> list[Tensor]:
        """From the old values at the piece's places to the new."""
        own = dict(zip((self._jaxpr.invars[place] for place in piece.places), old, strict=True))
        wanted = [self._jaxpr.outvars[place] for place in piece.places]
        return self._evaluate(piece.equations, wanted, self._known | own)

    def _evaluate(self, equations: list[Any], wanted: list[Any], known: Any) -> list[Tensor]:
        used = [*(var for equation in equations for var in equation.invars), *wanted]
        inputs = list(dict.fromkeys(var for var in used if _is_in(var, known)))
        info = self._jaxpr.debug_info._replace(
            arg_names=("",) * len(inputs), result_paths=("",) * len(wanted)
        )
        jaxpr = core.Jaxpr([], inputs, wanted, equations, debug_info=info)
        return list(core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, []))(*map(known.get, inputs)))


def _is_in(atom: Any, variables: Any) -> bool:
    return not isinstance(atom, core.Literal) and atom in variables


def _shared_and_rest(equations: list[Any], tensors: set[Any]) -> tuple[list[Any], list[Any]]:
    from_state = set(tensors)
    for equation in equations:
        if any(_is_in(var, from_state) for var in equation.invars):
            from_state.update(equation.outvars)
    needed: set[Any] = set()
    shared, rest = [], []
    for equation in reversed(equations):
        outputs = equation.outvars
        if from_state.isdisjoint(outputs) and any(not v.aval.shape or v in needed for v in outputs):
            needed.update(var for var in equation.invars if not isinstance(var, core.Literal))
            shared.append(equation)
        else:
            rest.append(equation)
    return shared[::-1], rest[::-1]


class _Groups:
    """Disjoint sets."""

    def __init__(self) -> None:
        self._parents: dict[Any, Any] = {}

    def of(self, member: Any) -> Any:
        while (parent := self._parents.get(member, member)) is not member:
            self._parents[member] = self._parents.get(parent, parent)
            member = parent
        return member

    def join(self, *members: Any) -> None:
        for member in members[1:]:
            self._parents[self.of(member)] = self.of(members[0])
