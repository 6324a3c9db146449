"""Processes on the loopback interface that train one model together."""

import os
import socket
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.arrays import BACKEND
from support.processes import finish, start_python

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
RANK, COUNT = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _calling(function, devices):
    program = f"import {function.__module__} as module; module.{function.__name__}()"
    if BACKEND == "torch":
        return f"""
            import torch.distributed as distributed
            distributed.init_process_group("gloo")
            {program}
            distributed.destroy_process_group()
        """
    return f"""
        import os, jax
        jax.config.update("jax_num_cpu_devices", {devices})
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        count, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
        address = os.environ["JAX_COORDINATOR_BIND_ADDRESS"]
        jax.distributed.initialize(address, count, rank, shutdown_timeout_seconds=20)
        {program}
    """


@contextmanager
def started(job, count, folder, devices=1, **variables):
    """`job` is a whole program, or a function of a module in `tests` to call once all have met."""
    program, port = job if isinstance(job, str) else _calling(job, devices), free_port()
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    variables |= {"JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}", "JAX_PLATFORMS": "cpu"}
    variables |= {"KERAS_TORCH_DEVICE": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    variables |= {"GLOO_SOCKET_IFNAME": LOOPBACK}
    Path(folder).mkdir(exist_ok=True)
    with ExitStack() as stack:
        workers = [start_python(program, folder, RANK=str(n), **variables) for n in range(count)]
        for worker in workers:
            stack.callback(worker.kill)
        yield workers


def run_workers(job, count, folder, **options):
    with started(job, count, folder, **options) as workers:
        return list(map(finish, workers))
