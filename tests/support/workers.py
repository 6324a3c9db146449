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


@contextmanager
def started(function, count, folder, devices=1, **variables):
    """Each worker calls this function of a module in `tests`, with `devices` of its own."""
    program = f"import {function.__module__} as module; module.{function.__name__}()"
    if BACKEND == "jax":  # which must come before anything computes
        program = f"""
            import os, jax
            jax.config.update("jax_num_cpu_devices", {devices})
            jax.config.update("jax_cpu_collectives_implementation", "gloo")
            address = "127.0.0.1:" + os.environ["MASTER_PORT"]
            rank = int(os.environ["RANK"])
            jax.distributed.initialize(
                address, {count}, rank, coordinator_bind_address=address,
                cluster_detection_method="deactivate", heartbeat_timeout_seconds=30,
                shutdown_timeout_seconds=10,
            )
            {program}
        """
    else:
        program = f"import torch.distributed as d; d.init_process_group('gloo'); {program}"
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    variables |= {"WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": LOOPBACK, "JAX_PLATFORMS": "cpu"}
    variables |= {"KERAS_TORCH_DEVICE": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    Path(folder).mkdir(exist_ok=True)
    with ExitStack() as stack:
        workers = [start_python(program, folder, RANK=str(n), **variables) for n in range(count)]
        for worker in workers:
            stack.callback(worker.kill)
        yield workers


def run_workers(function, count, folder, **options):
    with started(function, count, folder, **options) as workers:
        return list(map(finish, workers))
