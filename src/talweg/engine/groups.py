"""Groups of variables with their own scale on the learning rate and on the weight decay."""

import weakref
from collections.abc import Mapping
from typing import Any, Protocol

from talweg._core import checks
from talweg._core.variables import plain_number
from talweg.engine.selection import Selection

RATE, DECAY = 0, 1
_SCALE_NAMES = ("rate_scale", "decay_scale")


class _Holder(Protocol):
    """Keeps the scales of an optimizer's groups in a variable."""

    def read_back(self) -> None: ...

    def write_through(self) -> None: ...


class Group:
    """Variables that train at a multiple of the optimizer's learning rate or weight decay.

    Pass a list of groups to any of talweg's rules as `groups=`. A variable that is in several
    groups gets the product of their scales, and one that is in none gets 1. The optimizer keeps
    its own copies as `optimizer.groups`. You can set `rate_scale` and `decay_scale` on those, or on
    the original. The next step has the new value without a new compilation, and it is saved.

    Args:
        select: A regular expression that is searched in each variable's path, a layer, a
            variable, or a list of these. What matches no variable gives a warning.
        rate_scale: Multiplies the learning rate. At 0, the weights and their state stay as they
            are.
        decay_scale: Multiplies `weight_decay`.
        name: What `talweg.groups.summary` calls it.

    Example:
        >>> body, head = keras.layers.Dense(4), keras.layers.Dense(1)
        >>> model = keras.Sequential([keras.Input((3,)), body, head])
        >>> groups = [talweg.groups.Group(body, 0.0), talweg.groups.Group(head, 10.0)]
        >>> model.compile(talweg.optimizers.AdamW(1e-4, groups=groups), "mse")
        >>> history = model.fit(np.ones((2, 3)), np.ones(2), verbose=0)  # trains the head
        >>> model.optimizer.groups[0].rate_scale = 1.0  # and from now on the body too
    """

    def __init__(
        self,
        select: Any,
        rate_scale: float = 1.0,
        decay_scale: float = 1.0,
        *,
        name: str | None = None,
    ) -> None:
        self._selection = Selection.of("select", select)
        self._scales = list(map(checks.non_negative, _SCALE_NAMES, (rate_scale, decay_scale)))
        if not isinstance(name, str | None):
            checks.reject("name", name, "a string or None")
        self.name = name
        self._may_be_frozen = False
        self._holder: _Holder | None = None
        self._copies: weakref.WeakSet[Group] = weakref.WeakSet()
        # Which variables it had, and a checksum of all shapes: after loading, paths may differ.
        self._places: tuple[list[int], int] | None = None
        self._is_loaded = False

    @classmethod
    def _derived(cls, members: list[Any], name: str, **scales: float) -> "Group":
        """One that covers a share of a whole model, and so may be frozen, or another part's."""
        group = cls(members, name=name, **scales)
        group._may_be_frozen = True
        return group

    @property
    def rate_scale(self) -> float:
        return self._get(RATE)

    @rate_scale.setter
    def rate_scale(self, value: float) -> None:
        self._set(RATE, value)

    @property
    def decay_scale(self) -> float:
        return self._get(DECAY)

    @decay_scale.setter
    def decay_scale(self, value: float) -> None:
        self._set(DECAY, value)

    def _get(self, kind: int) -> float:
        if self._holder is not None:
            self._holder.read_back()
        return self._scales[kind]

    def _set(self, kind: int, value: Any) -> None:
        value = checks.non_negative(_SCALE_NAMES[kind], plain_number(value))
        for copy in self._copies:
            copy._set(kind, value)
        if value != self._get(kind):
            self._scales[kind] = value
            if self._holder is not None:
                self._holder.write_through()

    def _copy(self) -> "Group":
        copy = Group(self._selection.members, self.rate_scale, self.decay_scale, name=self.name)
        copy._may_be_frozen, copy._is_loaded = self._may_be_frozen, self._is_loaded
        copy._places = self._places if self._is_loaded else None
        return copy

    def get_config(self) -> dict[str, Any]:
        """Plain values, which `groups=` takes too."""
        config: dict[str, Any] = {"select": self._selection.as_patterns(), "name": self.name}
        config |= {"rate_scale": self.rate_scale, "decay_scale": self.decay_scale}
        if self._may_be_frozen:
            config["may_be_frozen"] = True
        if self._places is not None:
            config |= {"positions": list(self._places[0]), "shapes": self._places[1]}
        return config

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Group":
        arguments = dict(config)
        positions, shapes = arguments.pop("positions", None), arguments.pop("shapes", None)
        may_be_frozen = arguments.pop("may_be_frozen", False)
        group = cls(**arguments)
        group._may_be_frozen = may_be_frozen
        if positions is not None:
            group._places, group._is_loaded = (list(positions), shapes), True
        return group

    def __reduce__(self) -> Any:
        return Group.from_config, (self.get_config(),)

    def __str__(self) -> str:
        return self.name or str(self._selection)

    def __repr__(self) -> str:
        scales = f"rate_scale={self.rate_scale:g}, decay_scale={self.decay_scale:g}"
        return f"Group({self}, {scales})"


def checked_groups(given: Any) -> list[Group]:
    """A list within the list is spread out, as `layer_decay` gives one."""
    if isinstance(given, list | tuple):
        return [group for each in given for group in checked_groups(each)]
    if isinstance(given, Mapping) and "select" in given:
        return [Group.from_config(given)]
    if not isinstance(given, Group):
        checks.reject("groups", given, "a list of `talweg.groups.Group`")
    return [given]
