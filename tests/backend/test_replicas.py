"""Two replicas against one device with the global batch. The programs check what is exchanged."""

import socket
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from support.arrays import assert_close
from support.processes import finish, start_python
from support.replicas import on_one_device
from support.workers import LOOPBACK

# Each with its number of processes, and of results.
PROGRAMS = {
    "tensorflow_mirrored": (1, 4),
    "tensorflow_workers": (2, 6),
    "jax_devices": (1, 6),
    "torch_workers": (2, 8),
}


def free_ports():
    with socket.socket() as first, socket.socket() as second:
        for one in (first, second):
            one.bind(("127.0.0.1", 0))
        return f"{first.getsockname()[1]} {second.getsockname()[1]}"


@pytest.mark.filterwarnings("ignore:.*Lookahead's syncs:talweg.SlowPathWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.backend(name.split("_")[0])) for name in PROGRAMS]
)
@pytest.mark.full
def test_two_replicas_equal_one_device(name, tmp_path):
    program = (Path(__file__).parent / "replicas" / f"{name}.py").read_text()
    (process_count, result_count), ports = PROGRAMS[name], free_ports()
    with ExitStack() as stack:
        processes = [
            start_python(
                program, tmp_path, RANK=str(rank), PORTS=ports, GLOO_SOCKET_IFNAME=LOOPBACK
            )
            for rank in range(process_count)
        ]
        for process in processes:
            stack.callback(process.kill)
        for process in processes:
            finish(process)
    results = sorted(tmp_path.glob("*.npz"))
    assert len(results) == result_count
    expected = {kind: on_one_device(kind) for kind in {path.stem.rstrip("01") for path in results}}
    for path in results:
        assert_close(np.load(path).values(), expected[path.stem.rstrip("01")], atol=1e-5)
