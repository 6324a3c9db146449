"""`MirroredStrategy` over two logical CPUs."""

import numpy as np
import tensorflow as tf

halves = [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)

from support import keyed, replicas  # noqa: E402 (devices are set up first)

strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
reduce, exchanged = strategy.reduce, []


def spy(*arguments, **keywords):
    result = reduce(*arguments, **keywords)
    exchanged.append(result)
    return result


strategy.reduce = spy
for name in replicas.OPTIMIZERS:
    with strategy.scope():
        np.savez(name, *replicas.on_one_device(name))
assert 0 < max(x.shape.num_elements() for x in tf.nest.flatten(exchanged)) < 1000
with strategy.scope():
    assert abs(replicas.mean_by_one_step([1, 3, 8, np.nan], 4) - 5) < 1e-5
    replicas.check_logged_norms()
    keyed.check_that_replicas_are_refused()
