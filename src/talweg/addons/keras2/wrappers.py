"""What makes one of talweg's wrappers a wrapper of Addons."""

from typing import Any

from talweg._core.keras_hooks import keras_private
from talweg.addons.keras2.growing import AverageGrowth
from talweg.addons.keras2.methods import LegacyMethods, slots_in
from talweg.backend import Tensor, Variable


class AddonsWrapper(LegacyMethods):
    """Listed before a wrapper's class. A subclass says which slot the wrapper adds."""

    _slot_name: str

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


class AddonsAverage(AddonsWrapper):
    """Listed before the class of a wrapper that averages."""

    _slot_name = "average"
    _growth_class = AverageGrowth

    def _own_slots(self) -> list[Variable]:
        return [entry.average for entry in self._averages]

    def get_slot(self, variable: Variable, name: str) -> Variable:
        """A weight's "average", or a slot of the optimizer within."""
        self._require_built()
        if name == "average":
            self._bring_up_to_date()
        return super().get_slot(variable, name)
