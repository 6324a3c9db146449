"""The processes of `torch.distributed`, each with a whole model of its own; see `Processes`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import keras
import torch
import torch.distributed as distributed

from talweg.backend import lone_process
from talweg.backend.process_protocol import BatchShare, Shard
from talweg.backend.protocol import Tensor, Variable

have_own_variables = True
is_spread = lone_process.is_spread
writing_own_shards = lone_process.writing_own_shards
laid_out = lone_process.laid_out


def is_distributed() -> bool:
    return bool(distributed.is_available() and distributed.is_initialized())


def place() -> tuple[int, int]:
    return (distributed.get_rank(), distributed.get_world_size()) if is_distributed() else (0, 1)


def is_chief(model: Any) -> bool:
    return place()[0] == 0


def count(model: Any) -> int:
    return place()[1]


def wait_for_all(model: Any) -> None:
    if is_distributed():
        distributed.barrier()


def exchange(message: bytes) -> list[bytes]:
    device = "cpu" if "gloo" in distributed.get_backend_config() else None
    own = torch.frombuffer(bytearray(message), dtype=torch.uint8)
    own = own.to(device or torch.accelerator.current_accelerator())
    received = [torch.empty_like(own) for _ in range(count(None))]
    distributed.all_gather(received, own)
    return [each.cpu().numpy().tobytes() for each in received]


def why_no_shared_run(model: Any) -> str | None:
    if isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel):
        return "talweg does not support `ModelParallel` on torch. Use DDP, or shard on JAX"
    if not hasattr(model, "ddp_model"):
        return f"Keras {keras.version()} does not train under DDP by itself. Upgrade Keras"
    return None


def batch_share() -> BatchShare:
    rank, size = place()
    return BatchShare(rank, size, size)


def copy_from_chief(variables: Sequence[Variable]) -> None:
    alike = defaultdict(list)
    for variable in variables:
        alike[variable.value.dtype, variable.value.device].append(variable.value.detach())
    for values in alike.values():
        distributed.broadcast(joined := torch.cat([x.reshape(-1) for x in values]), 0)
        for x, new in zip(values, joined.split([x.numel() for x in values]), strict=True):
            x.copy_(new.view_as(x))


def shards(x: Tensor, name: str) -> list[Shard]:
    if not all(placement.is_replicate() for placement in getattr(x, "placements", ())):
        raise NotImplementedError(
            f"{name!r} is sharded as a `DTensor`, which talweg cannot save or load. "
            "Use torch's own distributed checkpoints, or shard on JAX."
        )
    return []
