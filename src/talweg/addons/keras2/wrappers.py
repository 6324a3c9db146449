"""What makes one of talweg's wrappers a wrapper of Addons."""

from typing import Any

from talweg._core.keras_hooks import keras_private
from talweg.addons.keras2.growing import Growing
from talweg.addons.keras2.methods import slots_in
from talweg.backend import Tensor, Variable, native
from talweg.wrappers.averaging.weight_average import Average
from talweg.wrappers.following import Follower, overwrite


class AddonsWrapper(Growing):
    """Listed before a wrapper's class. A subclass says which slot the wrapper adds."""

    _slot_name: str
    _follower: Follower | None

    @property
    def _optimizer(self) -> Any:
        return self.inner_optimizer

    def _own_slots(self) -> list[Variable]:
        raise NotImplementedError

    def _slots_by_place(self) -> dict[int, dict[str, Variable]]:
        if not self.built:
            return {}
        inner, beneath = self.inner_optimizer, slots_in(self.inner_optimizer)
        places = [keras_private.position(inner, v) for v in keras_private.built_variables(self)]
        return {
            place: {
                **beneath.get(-1 if inner_place is None else inner_place, {}),
                self._slot_name: own,
            }
            for place, (inner_place, own) in enumerate(zip(places, self._own_slots(), strict=True))
        }

    def _decayed_lr(self, var_dtype: Any) -> Tensor:
        return getattr(self.inner_optimizer, "_decayed_lr", super()._decayed_lr)(var_dtype)

    def _obstacle_to_growth(self) -> str | None:
        if isinstance(self.inner_optimizer, Growing):
            return self.inner_optimizer._obstacle_to_growth()
        return f"the {type(self.inner_optimizer).__name__} within it is not from `talweg.addons`"

    def _follow_weights(self, weights: list[Variable], copies: list[list[Variable]]) -> None:
        if self._follower is not None:
            self._follower.restart_frozen()
            self._follower = Follower(self, weights, copies)


class AddonsAverage(AddonsWrapper):
    """Listed before the class of a wrapper that averages."""

    _slot_name = "average"
    _averages: list[Average]

    def _own_slots(self) -> list[Variable]:
        return [entry.average for entry in self._averages]

    def get_slot(self, variable: Variable, name: str) -> Variable:
        """A weight's "average", or a slot of the optimizer within."""
        self._require_built()
        if name == "average":
            self._bring_up_to_date()
        return super().get_slot(variable, name)

    def _obstacle_to_growth(self) -> str | None:
        with native.eagerly():
            return "its averages are swapped in" if self.swapped else super()._obstacle_to_growth()

    def _grow(self, weights: list[Variable], new: list[Variable], old: list[Variable]) -> None:
        self.inner_optimizer.build(weights)
        lazy = {id(table) for table in self.lazily_averaged()}
        added = [self._add_average(weight, id(weight) in lazy) for weight in new]
        for entry in added:
            if not (self.starts_at_zero or native.was_restored([entry.average])):
                overwrite(entry.average, entry.read_weight())
        self._set_averages(
            sorted([*self._averages, *added], key=lambda e: self._position(e.weight))
        )
        self._follow_weights(weights, list(map(self._copies_of, self._averages)))

    def _state_of_weights(self) -> list[Variable]:
        return [copy for entry in self._averages for copy in self._copies_of(entry)]
