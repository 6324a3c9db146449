"""Running a row kernel on each device of a `keras.distribution`, over that device's own rows.

Every device gets the global batch's ids and gradients, so what is sent follows the batch.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.sharding import NamedSharding, PartitionSpec

from talweg.backend.protocol import Tensor, Variable

_NO_DISTRIBUTION = "on several devices, kernels need a `keras.distribution`"
_NOT_BY_ROW = "on several devices, kernels need tables that are replicated or sharded by row"


def _mesh() -> Any:
    if (distribution := keras.distribution.distribution()) is None:
        return None
    return distribution.device_mesh.backend_mesh


def local_device_count() -> int:
    return 1 if (mesh := _mesh()) is None else len(mesh.local_devices)


def _sharding(table: Variable) -> Any:
    layout = keras.distribution.distribution().get_variable_layout(table)
    return getattr(layout, "backend_layout", layout)


def _row_axes(table: Variable) -> Any:
    """The names of the mesh's axes that its rows are spread along, or None."""
    return None if _mesh() is None else next(iter(_sharding(table).spec), None)


def why_not(table: Variable) -> str | None:
    if (mesh := _mesh()) is None:
        return _NO_DISTRIBUTION if jax.device_count() > 1 else None
    sharding = _sharding(table)
    if getattr(sharding, "mesh", None) != mesh or any(sharding.spec[1:]):
        return _NOT_BY_ROW
    return None


def gathered(parts: Sequence[Tensor]) -> list[Tensor]:
    """A batch's ids and gradients, which reach all devices in one collective for each length."""
    if (mesh := _mesh()) is None:
        return list(parts)
    by_batch = PartitionSpec(keras.distribution.distribution().batch_dim_name)
    results, by_length = list(parts), defaultdict(list)
    for place, x in enumerate(parts):
        if x.size and x.dtype.itemsize == 4:
            by_length[len(x)].append(place)
    for length, places in by_length.items():
        bits = [parts[place].view("int32").reshape(length, -1) for place in places]
        joined = jnp.concatenate(bits, axis=1)
        for spec in (by_batch, PartitionSpec()):
            joined = jax.lax.with_sharding_constraint(joined, NamedSharding(mesh, spec))
        ends = list(accumulate(x.shape[1] for x in bits))
        for place, own in zip(places, jnp.split(joined, ends[:-1], axis=1), strict=True):
            results[place] = own.view(parts[place].dtype).reshape(parts[place].shape)
    return results


def on_each_device(
    function: Callable[[list[Tensor], list[Tensor]], list[Tensor]],
    whole: list[Any],
    columns: Sequence[Sequence[Variable]],
) -> list[Tensor]:
    """It gets all of `whole`, and its own rows of the tables' `columns`.

    It returns the new rows of the columns. Without any, it must return the same on each device.
    """
    values = [variable.value for own in columns for variable in own]
    if (mesh := _mesh()) is None:
        return function(whole, values)
    specs = [PartitionSpec(_row_axes(own[0])) for own in columns for _ in own]
    mapped = jax.shard_map(
        function,
        mesh=mesh,
        in_specs=(PartitionSpec(), specs),
        out_specs=specs or PartitionSpec(),
        check_vma=False,
    )
    return list(mapped(whole, values))


def own_ids(ids: Tensor, table: Variable, own_count: int) -> Tensor:
    """Within `on_each_device`. The ids of other devices' rows fall out of range."""
    if (axes := _row_axes(table)) is None:
        return ids
    own = ids - jax.lax.axis_index(axes).astype(ids.dtype) * own_count
    return jnp.where((ids >= 0) & (own >= 0) & (own < own_count), own, own_count)
