"""Which workers take part in a save or a load."""

from typing import Any

import keras

from talweg._core import keras_versions
from talweg.backend import Variable, native, processes
from talweg.store.team import Team


def of_all() -> Team:
    """Only for what every worker is sure to call."""
    return Team(*processes.place(), processes.exchange)


def sharded_weights(model: Any) -> list[Variable]:
    if processes.place()[1] == 1 or not isinstance(model, keras.Model):
        return []
    keras_versions.sync_state(model)
    return [each for each in model.weights if processes.shards(native.read(each), each.path)]


def of_shards(model: Any) -> Team:
    """A model that each worker has whole may be saved or loaded by one of them alone."""
    return Team() if processes.have_own_variables or not sharded_weights(model) else of_all()


def refuse_shards(model: Any, what: str, cure: str) -> None:
    if sharded := sharded_weights(model):
        raise NotImplementedError(
            f"{what} does not work with a weight that is sharded over several processes, as "
            f"{sharded[0].path!r} is. {cure}."
        )
