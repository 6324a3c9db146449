"""Keeping state that goes with the weights true when someone else sets or freezes a weight."""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.watching import Watcher, own_writes, watch, watchers_of
from talweg.backend import Tensor, Variable, native


class CopyKeeper(Protocol):
    def call_counter(self) -> Variable: ...

    def hides_live_weights(self) -> bool:
        """Whether the model holds other values than those that training would go on from."""

    def follow(self, weight: Variable, value: Tensor, is_whole: bool) -> None:
        """The weight is about to be set. `is_whole`: count even the entries that stay as new."""

    def restart(self, weight: Variable) -> None:
        """Make all copies of the weight equal to it."""


class Follower(Watcher):
    """Tells a keeper what is done to its weights. It costs nothing in a step.

    A weight that is set together with its copies is being loaded, and is none of the keeper's
    business. Loaders go in any order, so the first half of such a pair waits for the second,
    until the optimizer is next called.

    Args:
        keeper: A wrapper's stage, or the `DebtKeeper` of a rule's.
        weights: Those that it has copies of.
        copies: For each weight, the variables that the keeper would write on its account.
    """

    def __init__(
        self, keeper: CopyKeeper, weights: Sequence[Variable], copies: Sequence[list[Variable]]
    ) -> None:
        self.keeper, self._counter = keeper, keeper.call_counter()
        self._weights = {id(weight): weight for weight in weights}
        self._copies: Mapping[int, list[Variable]] = dict(zip(self._weights, copies, strict=True))
        self._came_first: dict[int, Literal["weight", "copy"]] = {}
        self._paired_at: int | None = None
        # By `id`: the weights set since the last call, and those that a load has yet to reach.
        self._just_set: set[int] = set()
        self._yet_to_load: set[int] = set()
        self._unset_at_load: set[int] = set()
        self._filled: set[int] = set()
        self._frozen_at: dict[int, int | None] = {}
        for variable in (self._counter, *weights, *(copy for own in copies for copy in own)):
            watch(variable, self)
        for weight, own in zip(weights, copies, strict=True):
            native.share_copies(weight, own)

    def _calls(self) -> int | None:
        return int(self._counter.numpy()) if keras_private.holds_value(self._counter) else None

    def before_assign(self, variable: Variable, value: Tensor) -> None:
        if (calls := self._calls()) is None:
            return  # JAX's `fit` has the state, and will overwrite this
        if calls != self._paired_at:
            self._came_first, self._paired_at = {}, calls
            self._just_set, self._yet_to_load = set(), set()
        if variable is self._counter:
            self._paired_at = int(value)
            self._frozen_at = dict.fromkeys(self._frozen_at, self._paired_at)
        elif id(variable) in self._weights:
            self._before_weight_is_set(variable, value)
        elif self._came_first.pop(id(variable), None) != "weight":
            self._came_first[id(variable)] = "copy"

    def before_fill(self, variable: Variable) -> None:
        if id(variable) in self._weights:
            self._filled.add(id(variable))
            self._take_in_old_value(variable)

    def _take_in_old_value(self, weight: Variable) -> None:
        self.keeper.follow(weight, native.read(weight), is_whole=False)

    def _before_weight_is_set(self, weight: Variable, value: Tensor) -> None:
        is_filled = id(weight) in self._filled  # so there is no telling which entries are new
        self._filled.discard(id(weight))
        if id(weight) in self._yet_to_load:
            self._yet_to_load.remove(id(weight))
            return
        self._just_set.add(id(weight))
        copies = set(map(id, self._copies[id(weight)]))
        loaded = {copy for copy in copies if self._came_first.get(copy) == "copy"}
        for copy in loaded:
            del self._came_first[copy]
        self._came_first |= dict.fromkeys(copies - loaded, "weight")
        if not loaded:
            is_whole = any(f.keeper.hides_live_weights() for f in _followers_of(weight))
            self.keeper.follow(weight, value, is_whole or is_filled)

    def after_unseen_assign(self, variable: Variable) -> None:
        with own_writes():
            self.keeper.follow(variable, native.read(variable), is_whole=True)

    def before_load(self, reports_weights: bool) -> None:
        """Keras loads a model's attributes by name, so `g_optimizer` before `generator`."""
        calls = self._calls()
        if calls != self._paired_at:
            self._just_set = set()
        is_reported = reports_weights and calls is not None
        self._unset_at_load = self._weights.keys() - self._just_set if is_reported else set()

    def after_load(self) -> None:
        self._came_first, self._paired_at = {}, self._calls()
        self._yet_to_load, self._unset_at_load = self._unset_at_load, set()
        self._frozen_at = dict.fromkeys(self._frozen_at, self._calls())

    def before_freeze(self, variable: Variable, is_frozen: bool) -> None:
        if id(variable) not in self._weights:
            return
        if is_frozen:
            self._frozen_at[id(variable)] = self._calls()
        else:
            self.restart_frozen()
            self._frozen_at.pop(id(variable), None)

    def restart_frozen(self) -> None:
        """Steps pass over a frozen weight, so its copies are brought up to it afterwards."""
        if not self._frozen_at or (calls := self._calls()) is None:
            return
        with own_writes():
            for key, frozen_at in self._frozen_at.items():
                if frozen_at != calls:
                    self.keeper.restart(self._weights[key])
        self._frozen_at = dict.fromkeys(self._frozen_at, calls)


def restart_copies(weight: Variable, but_for: CopyKeeper) -> None:
    """In the other wrappers, make the value that the weight has now the one to go on from."""
    with own_writes():
        for follower in _followers_of(weight):
            if follower.keeper is not but_for:
                follower.keeper.restart(weight)


def _followers_of(weight: Variable) -> list[Follower]:
    return [watcher for watcher in watchers_of(weight) if isinstance(watcher, Follower)]
