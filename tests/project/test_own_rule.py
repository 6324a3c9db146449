"""The page "Your own rule" is enough to write a rule from, and its lists agree with the code."""

import html
import re
from pathlib import Path

import keras
import numpy as np
import pytest

import talweg
from talweg.backend import kernels
from talweg.backend.protocol import Backend
from talweg.engine import RuleOptimizer, native
from talweg.engine import step as step_module
from talweg.kernels.program import NotRowWiseError, Recorder

PAGE = (Path(__file__).parents[2] / "docs" / "own-rule.md").read_text()
TABLE_ROWS = [line[2:-2].split(" | ") for line in PAGE.splitlines() if line.startswith("| ")]
START = np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)


@keras.saving.register_keras_serializable("own_rule")
class Adamax(RuleOptimizer):
    """It uses nothing but what the page describes."""

    def __init__(self, learning_rate=0.001, beta_1=0.9, beta_2=0.999, epsilon=1e-7, **options):
        super().__init__(learning_rate, **options)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon

    def slots(self):
        return {"momentum": 0.0, "peak": 0.0}

    def prepare(self, scalars, step):
        return {"rate": step.learning_rate / step.bias_correction(self.beta_1)}

    def rule(self, gradient, weight, state, step):
        momentum = native.lerp(state["momentum"], gradient, 1 - self.beta_1)
        peak = native.maximum(self.beta_2 * state["peak"], native.absolute(gradient))
        change = step.shared["rate"] * momentum / (peak + self.epsilon)
        return weight - change, {"momentum": momentum, "peak": peak}


def in_numpy(batches, rate, decay, clip):
    """Lazy Adamax with betas of 0.5 and 0.75, on `sum(w * w)`, in the order that the page gives."""
    weight, momentum, peak = START.astype("float64"), np.zeros((4, 3)), np.zeros((4, 3))
    for number, ids in enumerate(batches, start=1):
        gradient = np.clip(2 * weight[ids], -clip, clip)
        weight[ids] *= 1 - rate * decay
        momentum[ids] = 0.5 * momentum[ids] + 0.5 * gradient
        peak[ids] = np.maximum(0.75 * peak[ids], np.abs(gradient))
        weight[ids] -= rate / (1 - 0.5**number) * momentum[ids] / (peak[ids] + 1e-7)
    return weight


def test_a_rule_written_from_the_page_runs_as_a_row_kernel():
    table = keras.layers.Embedding(4, 3, weights=[START])
    model = keras.Sequential([keras.Input((), dtype="int32"), table])
    group = talweg.groups.Group("embeddings", rate_scale=0.5, decay_scale=2.0)
    made = Adamax(0.2, 0.5, 0.75, lazy=True, weight_decay=0.25, clipvalue=1.0, groups=[group])
    optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(made))
    model.compile(optimizer, lambda _, rows: 2 * keras.ops.sum(rows * rows, axis=-1))
    batches = [[0, 1], [1, 3], [0, 3]]
    model.fit(np.ravel(batches), np.zeros((6, 3)), batch_size=2, shuffle=False, verbose=0)
    assert [(each.path, each.reason) for each in optimizer.table_paths()] == [("kernel", None)]
    expected = in_numpy(batches, rate=0.1, decay=0.5, clip=1.0)
    np.testing.assert_allclose(table.get_weights()[0], expected, atol=1e-6)


def test_its_dense_updates_are_those_of_keras():
    def trained(kind):
        weight = keras.Variable(START, constraint=keras.constraints.NonNeg())
        optimizer = kind(0.1, weight_decay=0.5, clipnorm=1.0)
        for shift in (0.3, -0.6):
            optimizer.apply([keras.ops.array(START + shift)], [weight])
        return weight.numpy()

    np.testing.assert_allclose(trained(Adamax), trained(keras.optimizers.Adamax), atol=1e-6)


def code_in(cell):
    return [html.unescape(code) for code in re.findall(r"(?:`|<code>)(.+?)(?:`|</code>)", cell)]


def operations(in_kernel):
    return [code for row in TABLE_ROWS if row[-1] == in_kernel for code in code_in(row[1])]


def names_at(place):
    return {name for row in TABLE_ROWS if row[0].startswith(place) for name in code_in(row[1])}


def evaluated(operation, x, y):
    names = {"keras": keras, "native": native, "x": x, "y": y, "a": x > y, "b": x > 0.5}
    if re.search(r"\b(m|ids)\b", operation):
        names["m"] = native.einsum("ij,ik->jk", x, x)
        names["ids"] = native.tensor([2, 0, 1], "int32")
    result = eval(operation, names)
    return result if keras.ops.is_tensor(result) else result[0]


def fits_a_kernel(operation):
    def rule(updates, x, y):
        result = native.cast_like(evaluated(operation, x, y), x)
        return [y + (result if tuple(result.shape) in ((5, 3), (5, 1)) else native.total(result))]

    recorder = Recorder(rows=5, width=3)
    inputs = [recorder.gradient((5, 3)), recorder.column((5, 3))]
    try:
        recorder.finish(kernels.translate(rule, recorder, inputs))
    except NotRowWiseError:
        return False
    return True


@pytest.mark.parametrize("in_kernel", ["Yes", "No"])
def test_a_kernel_takes_the_operations_that_the_page_says(in_kernel):
    verdicts = {operation: fits_a_kernel(operation) for operation in operations(in_kernel)}
    assert verdicts
    assert [operation for operation, fits in verdicts.items() if fits != (in_kernel == "Yes")] == []


@pytest.mark.once
def test_the_page_lists_all_of_the_back_ends_arithmetic():
    listed = set(re.findall(r"native\.(\w+)", " ".join(operations("Yes") + operations("No"))))
    assert set(Backend.__annotations__) - listed == set()


def test_the_page_lists_the_attributes_that_are_taken():
    ours, theirs = RuleOptimizer(0.1), keras.optimizers.Optimizer(0.1)
    for optimizer in (ours, theirs):
        optimizer.build([keras.Variable(START)])
    taken = {name for name in set(dir(ours)) - set(dir(theirs)) if not name.startswith("_")}
    assert names_at("Attributes") == taken


@pytest.mark.once
@pytest.mark.parametrize("name", sorted(step_module.ENGINES_NAMES))
def test_a_taken_key_from_prepare_gets_a_warning(name):
    class Clashing(Adamax):
        def prepare(self, scalars, step):
            return super().prepare(scalars, step) | {name: step.learning_rate}

    with pytest.warns(talweg.TalwegWarning, match=rf"`Clashing.prepare` returns \['{name}'\]"):
        Clashing().apply([keras.ops.array(START)], [keras.Variable(START)])


@pytest.mark.once
def test_the_page_lists_the_keys_that_are_taken():
    assert names_at("Keys of `step.shared`") == step_module.ENGINES_NAMES
    engine = "".join(file.read_text() for file in Path(step_module.__file__).parent.rglob("*.py"))
    assert names_at("Keys of `step.traits`") == set(
        re.findall(r'traits(?:\.get\(|\[)"(\w+)', engine)
    )
