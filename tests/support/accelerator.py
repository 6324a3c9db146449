"""torch's `meta` device, made to behave as a GPU does towards the host."""

from contextlib import contextmanager

import keras
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# CUDA lets a scalar on the host into plain arithmetic. It lets more through, with a silent copy.
TAKE_HOST_SCALARS = {aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.floor_divide}
TAKE_HOST_SCALARS |= {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.bitwise_and}
# These read their status on the host.
WAITING_KERNELS = {aten._linalg_eigh, aten._linalg_svd}


class Accelerator(TorchDispatchMode):
    """Refuses to mix devices, and lists what would have made the host wait.

    An operation whose result has a shape that depends on values fails on `meta` by itself.
    """

    def __init__(self, lacking):
        super().__init__()
        self.lacking, self.waits = lacking, []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords, kernel = keywords or {}, function.overloadpacket
        given = keras.tree.flatten([list(arguments), keywords])
        tensors = [x for x in given if isinstance(x, torch.Tensor)]
        on_host = [x for x in tensors if x.is_cpu]
        is_remote = len(on_host) < len(tensors)
        target = keywords.get("device")
        if kernel is aten._local_scalar_dense and is_remote:
            self.waits.append("read")
            return tensors[0].dtype == torch.bool
        if kernel is aten._to_copy and target is not None and target != tensors[0].device:
            self.waits.append("download" if is_remote else "upload")
            if is_remote:
                return torch.zeros(tensors[0].shape, dtype=keywords.get("dtype", tensors[0].dtype))
        elif kernel is aten.copy_ and is_remote and on_host:
            self.waits.append("copy")
        elif is_remote and any(x.ndim or kernel not in TAKE_HOST_SCALARS for x in on_host):
            raise RuntimeError(f"Expected all tensors to be on the same device: {function}")
        if is_remote and kernel in self.lacking:
            raise NotImplementedError(f"{function} is not implemented for this device.")
        if is_remote and kernel in WAITING_KERNELS:
            self.waits.append(kernel.__name__)
        return function(*arguments, **keywords)


class OperationCount(TorchDispatchMode):
    """Of those that are not views, and so would each be a launch on a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.count += not function.is_view
        return function(*arguments, **(keywords or {}))


class _Constructors(TorchFunctionMode):
    """The copy within `torch.tensor(data, device=...)` is hidden from the dispatcher."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        is_from_data = function in (torch.tensor, torch.as_tensor)
        is_from_data = is_from_data and not isinstance(arguments[0], torch.Tensor)
        if is_from_data and str(keywords.get("device")) == "meta":
            self.waits.append("upload")
        return function(*arguments, **keywords)


@contextmanager
def accelerator(lacking=()):
    """Keras computes on the device within this. It gives the growing list of waits."""
    with keras.device("meta"), Accelerator(lacking) as mode, _Constructors(mode.waits):
        yield mode.waits
