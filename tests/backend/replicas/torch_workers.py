"""One of two processes under DDP."""

import os
from pathlib import Path

import numpy as np
import torch.distributed as distributed

import talweg
from support import keyed, replicas
from support.arrays import assert_identical

rank = int(os.environ["RANK"])
distributed.init_process_group("gloo", Path("meeting").absolute().as_uri(), rank=rank, world_size=2)
x, y = (z.reshape(-1, 2, replicas.BATCH // 2, z.shape[1])[:, rank] for z in replicas.spread_data())

for name in replicas.OPTIMIZERS:
    model = replicas.new_model(name)
    keeper = talweg.callbacks.KeepCheckpoints(f"store-{name}", "loss")
    written = []
    keeper.saver._log_fn = written.append
    model.fit(
        (batch for batch in zip(x, y, strict=True)), verbose=0, shuffle=False, callbacks=[keeper]
    )
    np.savez(f"{name}{rank}", *replicas.outcome(model))
    assert len(written) == 1 - rank, written
    if name != "keras":
        assert model.weights[0].value.grad.is_sparse
        assert (
            sum(map(int, model.ddp_model._get_ddp_logging_data()["bucket_sizes"].split(","))) < 1000
        )
    resumed = replicas.new_model(name)
    assert keeper.resume(resumed) == 1
    assert_identical(replicas.outcome(resumed), replicas.outcome(model))

assert abs(replicas.mean_by_one_step([[1, 3], [8, np.nan]][rank], 2) - 5) < 1e-5
keyed.check_that_replicas_are_refused()
distributed.destroy_process_group()
