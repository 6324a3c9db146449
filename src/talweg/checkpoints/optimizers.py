"""Describing the optimizers of a model, to tell later whether saved state is theirs."""

from typing import Any

from talweg._core.building import build_for
from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.held_optimizers import optimizers_of
from talweg.backend import Variable
from talweg.checkpoints.manifest import classes_of, shape_difference
from talweg.engine.facade.base import RowAwareOptimizer
from talweg.engine.state.debts import is_of_catch_up, without_catch_up
from talweg.engine.state.slots import owners_of

Description = dict[str, Any]
WEIGHTS_ALONE = "`restore(model, candidate, with_optimizer=False)` loads the weights alone"


def stored_variables(optimizer: Any) -> list[Variable]:
    is_ours = isinstance(optimizer, RowAwareOptimizer)
    return list(optimizer.stored_variables() if is_ours else optimizer.variables)


def _places(model: Any, variables: list[Variable]) -> list[int | None]:
    places = {id(weight): place for place, weight in enumerate(model.weights)}
    return [places.get(id(variable)) for variable in variables]


def trainable_places(model: Any) -> list[int | None]:
    return _places(model, model.trainable_variables)


def describe(optimizer: Any, model: Any) -> Description:
    """Weights are given by their places among the model's."""
    state = stored_variables(optimizer)
    weights = keras_private.built_variables(optimizer) if optimizer.built else []
    places = _places(model, weights)
    return {
        "classes": classes_of(optimizer),
        "shapes": [list(variable.shape) for variable in state],
        "weights": places if optimizer.built else None,
        "owners": [
            [None if weight is None else places[weight], role]
            for weight, role in owners_of(state, weights)
        ],
    }


def prepare(details: dict[str, Any], model: Any) -> str | None:
    """Build the model's optimizers as the saved ones were. Returns how they differ, if they do."""
    optimizers, saved = optimizers_of(model), details["optimizers"]
    for place, description in saved.items():
        if place not in optimizers and description["weights"] is not None:
            return f"it has an optimizer at {place!r}, and the model has none; {WEIGHTS_ALONE}"
    for place, optimizer in optimizers.items():
        if place not in saved:
            return f"the model has an optimizer at {place!r}, and it has none; {WEIGHTS_ALONE}"
        if difference := _prepare_one(place, optimizer, model, details):
            return difference
    return None


def _prepare_one(place: str, optimizer: Any, model: Any, details: dict[str, Any]) -> str | None:
    saved, trainable = details["optimizers"][place], trainable_places(model)
    if saved["classes"] != classes_of(optimizer):
        return f"its {place} is {saved['classes']}, and the model's is {classes_of(optimizer)}"
    if saved["weights"] is not None and not optimizer.built:
        if place == "optimizer" and trainable not in (details["trainable"], saved["weights"]):
            return _changed_set(model, details["trainable"], trainable)
        if None in saved["weights"]:
            return f"its {place} also trains variables outside the model, so build that one first"
        weights = model.weights  # Keras walks the whole model for each read
        build_for(model, optimizer, [weights[weight] for weight in saved["weights"]])
    now = describe(optimizer, model)
    if saved["weights"] is not None and now["weights"] != saved["weights"]:
        # talweg's optimizers leave out the state of weights that were frozen since their build.
        unfrozen = [weight for weight in saved["weights"] if weight in details["trainable"]]
        if now["weights"] != unfrozen or not isinstance(optimizer, RowAwareOptimizer):
            return _changed_set(model, saved["weights"], now["weights"])
        saved = _without_frozen(saved, unfrozen)
    state, owners = stored_variables(optimizer), now["owners"]
    if not any(is_of_catch_up(role) for _, role in saved["owners"]):  # it may be turned on
        state = without_catch_up(state)
        owners = [owner for owner in owners if not is_of_catch_up(owner[1])]
    if difference := shape_difference(place, saved["shapes"], state):
        return _other_kind_of_rate(saved["owners"], owners) or difference
    for slot, (theirs, _), (ours, _) in zip(state, saved["owners"], owners, strict=True):
        if None not in (theirs, ours) and theirs != ours:
            return f"it has state of {model.weights[theirs].path!r} in the place of {slot.path!r}"
    return None


def _other_kind_of_rate(saved: list[Any], now: list[Any]) -> str | None:
    """Only a rate that is a number has a variable."""
    theirs, ours = (sum(role == "learning_rate" for _, role in each) for each in (saved, now))
    if theirs == ours:
        return None
    kinds = ("a number", "a schedule")[:: 1 if theirs > ours else -1]
    return f"its learning rate is {kinds[0]}, and the model's is {kinds[1]}; {WEIGHTS_ALONE}"


def _without_frozen(saved: Description, unfrozen: list[int]) -> Description:
    stays = [weight is None or weight in unfrozen for weight, _ in saved["owners"]]
    return {
        name: [entry for entry, does in zip(saved[name], stays, strict=True) if does]
        for name in ("shapes", "owners")
    }


def _changed_set(model: Any, saved: list[int | None], now: list[int | None]) -> str:
    def paths(places: list[int | None], others: list[int | None]) -> list[str]:
        return [model.weights[p].path for p in places if p is not None and p not in others][:4]

    return (
        f"the set of trainable weights has changed. Only it trains {paths(saved, now)}, and only "
        f"the model {paths(now, saved)}. Freeze the same layers; {WEIGHTS_ALONE}"
    )
