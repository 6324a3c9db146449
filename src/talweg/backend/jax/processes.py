"""The processes of `jax.distributed`, over which each variable is one array; see `Processes`."""

import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import multihost_utils

from talweg.backend import lone_process
from talweg.backend.jax import memory
from talweg.backend.process_protocol import BatchShare, Shard, WritableShard
from talweg.backend.protocol import Tensor, Variable

have_own_variables = False
copy_from_chief = lone_process.copy_from_chief


def place() -> tuple[int, int]:
    return jax.process_index(), jax.process_count()


def is_chief(model: Any) -> bool:
    return place()[0] == 0


def count(model: Any) -> int:
    return place()[1]


def wait_for_all(model: Any) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("talweg")


def exchange(message: bytes) -> list[bytes]:
    received = multihost_utils.process_allgather(np.frombuffer(message, "uint32"))
    return [each.tobytes() for each in received]


def why_no_shared_run(model: Any) -> str | None:
    if keras.distribution.distribution() is None or not all(map(is_spread, model.weights)):
        return (
            "each process has a model of its own. Call `keras.distribution.set_distribution` "
            "before you build it, with a mesh over the devices of all processes"
        )
    return None


def batch_share() -> BatchShare:
    """Processes whose devices lie at the same places of the mesh's batch axis take the same."""
    distribution = keras.distribution.distribution()
    mesh = distribution.device_mesh.backend_mesh
    along = np.moveaxis(mesh.devices, mesh.axis_names.index(distribution.batch_dim_name), 0)
    own = [i for i, x in enumerate(along) if set(np.ravel(x)) & set(jax.local_devices())]
    if len(along) % len(own) or own[0] % len(own) or own[-1] - own[0] >= len(own):
        raise ValueError(
            "The devices of each process must lie side by side on the mesh's batch axis, and be "
            f"equally many. Received: places {own} of {len(along)}"
        )
    return BatchShare(own[0] // len(own), len(along) // len(own), len(along))


def is_spread(variable: Variable) -> bool:
    return not variable.value.is_fully_addressable


def _start_of(index: tuple[slice, ...]) -> tuple[int, ...]:
    return tuple(span.start or 0 for span in index)


def shards(x: Tensor, name: str) -> list[Shard]:
    """Of the processes that hold the same shard, the first answers for it."""
    if x.is_fully_addressable or x.is_fully_replicated:
        return []
    holders: dict[tuple[int, ...], int] = {}
    for device, index in x.sharding.devices_indices_map(x.shape).items():
        start = _start_of(index)
        holders[start] = min(holders.get(start, device.process_index), device.process_index)
    own = {_start_of(shard.index): shard.data for shard in x.addressable_shards}
    shape, rank = x.sharding.shard_shape(x.shape), jax.process_index()
    return [
        Shard(worker, start, shape, own[start] if worker == rank else None)
        for start, worker in sorted(holders.items())
    ]


@contextmanager
def writing_own_shards(variable: Variable, is_in_fit: bool) -> Iterator[list[WritableShard]]:
    if jax.default_backend() == "cpu":
        own = memory.taken_over(variable, is_in_fit).addressable_shards
        yield [(_start_of(shard.index), memory.writable(shard.data)) for shard in own]
        return
    x = variable.value
    copies = {s.device: (_start_of(s.index), np.array(s.data)) for s in x.addressable_shards}
    yield list(copies.values())
    placed = [jax.device_put(values, device) for device, (_, values) in copies.items()]
    variable.assign(jax.make_array_from_single_device_arrays(x.shape, x.sharding, placed))


def laid_out(
    shape: tuple[int, ...], dtype: str, layout: Any, fill: Callable[[Variable], Any]
) -> Tensor:
    sharding = getattr(layout, "backend_layout", layout)
    if isinstance(sharding.mesh, jax.sharding.AbstractMesh):
        sharding = jax.sharding.NamedSharding(jax.sharding.get_mesh(), sharding.spec)

    def build() -> Tensor:
        zeros = jax.jit(partial(jnp.zeros, shape, dtype), out_shardings=sharding)
        sample = fill(result := keras.Variable(zeros(), trainable=False, name="shards"))
        digest = zlib.crc32(sample.tobytes()).to_bytes(4)
        if is_spread(result) and len(set(exchange(digest))) > 1:
            raise ValueError(
                f"The processes draw different initial values for a weight of shape {shape}. Call "
                "`keras.utils.set_random_seed` with the same seed in all, before you build it."
            )
        return result.value

    # Keras has set a mesh for this thread, over all of which every draw would be spread.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(build).result()
