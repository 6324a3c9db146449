"""torch off the CPU. `meta` shows what runs where; the same code on the CPU gives numbers."""

import keras
import numpy as np
import pytest

import talweg
from support.arrays import BACKEND, assert_close, assert_identical, snapshot, tensor, variable
from support.catalogue import ALL, ELEMENT_WISE, NESTED, RULES, each, each_in_full, in_full, wrap
from support.models import fit, small_model
from support.streams import run
from talweg import Rows, nan
from talweg.backend import native
from talweg.groups import Group
from talweg.optimizers import SGD, SOAP, Adam, ConditionalGradient, LazyAdam

pytestmark = pytest.mark.backend("torch")

if BACKEND == "torch":
    import torch

    from support.accelerator import OperationCount, accelerator
    from talweg.backend.torch import devices

COSINE = keras.optimizers.schedules.CosineDecay(0.1, 10, warmup_target=0.2, warmup_steps=2)
WARMUP = talweg.schedules.LinearWarmup(COSINE, 2)


def on_device(*shape, dtype="float32"):
    return keras.ops.zeros(shape, dtype)


def device_variables(count, name):
    return [keras.Variable("zeros", (6, 3), name=name) for _ in range(count)]


def waits_in_steps(new_optimizer, kernels=2, tables=0, steps=4):
    """Over several steps, after the first."""
    with accelerator() as waits:
        optimizer = new_optimizer()
        variables = device_variables(kernels, "kernel") + device_variables(tables, "embeddings")
        rows = Rows(on_device(5, dtype="int32"), on_device(5, 3))
        gradients = [on_device(6, 3)] * kernels + [rows] * tables
        optimizer.apply(gradients, variables)
        waits.clear()
        for _ in range(steps):
            optimizer.apply(gradients, variables)
        return list(waits)


def test_the_stand_in_sees_what_it_should():
    with accelerator() as waits:
        x = on_device(2)
        with pytest.raises(RuntimeError, match="same device"):
            torch.where(x > 0, x, torch.ones(2))
        x = x * torch.tensor(2.0)
        assert not waits
        bool(x.any()), x.cpu(), torch.ones(2).to("meta"), torch.tensor(1.0, device="meta")
    assert waits == ["read", "download", "upload", "upload"]


@pytest.mark.filterwarnings("ignore:rowwise=True found no")
@each(RULES)
def test_a_dense_rule_never_waits(make):
    # CUDA's own decomposition checks its status, once for each kernel and step.
    expected = ["_linalg_svd"] * 8 if make.keywords.get("ord") == "nuclear" else []
    assert waits_in_steps(lambda: make(weight_decay=0.1, global_clipnorm=1.0)) == expected


@pytest.mark.stack
@pytest.mark.parametrize("kernels", [1, 5])  # the second is fused
@pytest.mark.parametrize(
    "options",
    [
        {"state_dtype": "bfloat16"},
        {"learning_rate": COSINE, "clipnorm": 1.0},
        {"learning_rate": WARMUP, "cautious": True, "loss_scale_factor": 2.0},
        {"gradient_accumulation_steps": 2, "clipvalue": 1.0},
        {"use_ema": True, "ema_overwrite_frequency": 2},
    ],
    ids="+".join,
)
def test_no_option_makes_it_wait(options, kernels):
    assert waits_in_steps(lambda: Adam(**options), kernels) == []


@pytest.mark.parametrize("kernels", [1, 5])
@pytest.mark.parametrize(
    "names",
    ["MovingAverage", "ExponentialMovingAverage", "SWA-Lookahead", "LatestAverage", "EpochClock"],
)
def test_nor_does_a_wrapper_that_goes_by_the_clock(names, kernels):
    assert waits_in_steps(lambda: wrap(names, Adam(COSINE)), kernels) == []


@pytest.mark.parametrize("steps", [None, 2])
def test_nor_does_monitoring(steps):
    def new_optimizer():
        return wrap("Monitored", LazyAdam(COSINE, gradient_accumulation_steps=steps))

    assert waits_in_steps(new_optimizer, tables=2) == ["download"] * 4  # the check of the ids


def test_a_finite_check_waits_once_a_step():
    for wrapper in (talweg.optimizers.SkipNonFinite, talweg.optimizers.LossScaleOptimizer):
        assert waits_in_steps(lambda wrapper=wrapper: wrapper(Adam())) == ["read"] * 4


@each(ELEMENT_WISE)
def test_the_ids_of_all_tables_are_checked_in_one_wait(make):
    assert waits_in_steps(lambda: make(lazy=True), tables=3, steps=1) == ["download"]


def test_nor_do_catching_up_and_groups_add_one():
    def new_optimizer():
        return LazyAdam(catch_up=True, weight_decay=0.1, groups=[Group("embeddings", 0.5)])

    assert waits_in_steps(new_optimizer, tables=3, steps=1) == ["download"]


@pytest.mark.parametrize(
    "names", ["Transformed-SWA", in_full("Lookahead-ExponentialMovingAverage")]
)
@pytest.mark.full
def test_waits_do_not_grow_with_the_tables(names, monkeypatch):
    monkeypatch.setattr(talweg.engine.chain.accumulation, "is_large", lambda _: True)

    def new_optimizer():
        inner = LazyAdam(WARMUP, state_dtype="bfloat16", gradient_accumulation_steps=2)
        return talweg.optimizers.LossScaleOptimizer(wrap(names, inner))

    assert waits_in_steps(new_optimizer, tables=1) == waits_in_steps(new_optimizer, tables=2)


def test_the_gradients_of_a_model_s_tables():
    with accelerator() as waits:
        layers, optimizer = [talweg.layers.SparseEmbedding(6, 3) for _ in range(3)], LazyAdam()
        loss = sum(layer(on_device(5, dtype="int32")).sum() for layer in layers)
        optimizer.build([layer.embeddings for layer in layers])
        waits.clear()
        optimizer.scale_loss(loss).backward()
        optimizer.apply([table.value.grad for table in optimizer.tables()])
        optimizer.apply([on_device(6, 3)] * 3)  # as from the stock layer
    assert waits == ["download"]


@pytest.mark.parametrize("names", ["", "Transformed", "LossScaleOptimizer-Lookahead"])
@pytest.mark.parametrize("form", ["rows", "sparse", "dense"])
def test_gradients_from_the_host_are_moved(form, names):
    ids, values = torch.tensor([1, 1]), torch.ones(2, 3)
    sparse = torch.sparse_coo_tensor(ids[None], values, (6, 3), check_invariants=False)
    gradient = {"rows": Rows(ids, values), "sparse": sparse, "dense": sparse.to_dense()}[form]
    with accelerator() as waits:
        optimizer = talweg.optimizers.MovingAverage(LazyAdam())
        optimizer = wrap(names, optimizer) if names else optimizer
        variables = device_variables(1, "embeddings") + device_variables(1, "kernel")
        optimizer.apply([gradient, torch.ones(6, 3)], variables)
    assert "upload" in waits
    assert all(x.value.is_meta for x in variables + optimizer.variables)


@pytest.mark.stack
def test_labels_and_weights_from_the_host_are_moved():
    labels, classes, weights = torch.ones(4, 3), torch.ones(4, dtype=torch.int64), torch.ones(4)
    with accelerator():
        scores = on_device(4, 3)
        results = [
            talweg.losses.IgnoreMissing("mse")(labels, scores, weights),
            talweg.losses.IgnoreMissing("mse")(labels, labels),
            talweg.losses.IgnoreMissing("sparse_categorical_crossentropy", missing_value=-1)(
                classes, scores, weights
            ),
            talweg.metrics.IgnoreMissing("mae")(labels, scores, weights),
            talweg.metrics.IgnoreMissing(keras.metrics.F1Score(threshold=0.5))(labels, scores),
            nan.reduce_nansum(scores, labels),
            nan.reduce_nansum(labels, scores),
            nan.reduce_nanmean(labels),
            nan.linear_combination(labels, scores, labels),
            talweg.layers.SparseEmbedding(6, 3)(classes),
            WARMUP(torch.arange(4)),
        ]
    assert all(result.is_meta for result in results)


@pytest.mark.parametrize(
    "new_optimizer",
    [lambda: SOAP(precondition_frequency=1), lambda: ConditionalGradient(0.5, ord="nuclear")],
)
def test_a_decomposition_that_the_device_lacks_runs_on_the_host(new_optimizer):
    aten = torch.ops.aten
    with accelerator(lacking={aten._linalg_eigh, aten.linalg_qr, aten._linalg_svd}) as waits:
        optimizer, variables = new_optimizer(), device_variables(1, "kernel")
        for _ in range(2):
            waits.clear()
            optimizer.apply([on_device(6, 3)], variables)
            assert set(waits) == {"download", "upload"}


@pytest.fixture
def as_if_on_a_device(monkeypatch):
    """Call it, and the CPU takes the paths of a device from then on."""
    return lambda: monkeypatch.setattr(devices, "is_on_host", lambda _: False)


@each(ALL)
def test_a_device_s_path_gives_the_same_numbers(make, as_if_on_a_device):
    def outcome(form):
        optimizer = make(lazy=True, global_clipnorm=1.0)
        weights = run(optimizer, form=form)
        optimizer.settle()
        return weights + snapshot(optimizer.variables)

    expected = outcome("rows")
    as_if_on_a_device()
    for form in ("native", "dense"):
        assert_close(outcome(form), expected)


@each_in_full({name: ALL[name] for name in ALL if "Prodigy" not in name}, quick=[NESTED])
def test_and_the_same_under_fit_with_accumulation(make, as_if_on_a_device, monkeypatch):
    monkeypatch.setattr(talweg.engine.chain.accumulation, "is_large", lambda _: True)

    def weights():
        return fit(small_model(make(lazy=True, gradient_accumulation_steps=2)), size=22)

    expected = weights()
    as_if_on_a_device()
    assert_close(weights(), expected)


@pytest.mark.parametrize(
    ("ids", "values", "changed"),
    [([], [], []), ([1, 1], [1, -1], []), ([0, 0, 0], [1, 1, 1], [0]), ([2, 2, 1], [1, 1, 0], [2])],
)
def test_padding_changes_no_row(ids, values, changed, as_if_on_a_device):
    as_if_on_a_device()
    table, optimizer = variable([[1.0], [2.0], [3.0]]), SGD(1, 0.5, lazy=True, weight_decay=0.5)
    optimizer.apply([Rows(tensor(ids, "int32"), tensor(values).reshape(-1, 1))], [table])
    assert np.flatnonzero(table.numpy().ravel() != [1, 2, 3]).tolist() == changed
    assert np.flatnonzero(optimizer.variables[-1].numpy()).tolist() == changed


def test_a_stray_id_on_a_device_is_named_before_any_write(as_if_on_a_device):
    as_if_on_a_device()
    tables, optimizer = [variable(np.ones((3, 1))), variable(np.ones((9, 1)))], LazyAdam()
    rows = [Rows(tensor(ids, "int32"), tensor([[1], [1]])) for ids in ([0, 2], [8, 9])]
    with pytest.raises(ValueError, match=r"in \[0, 9\). Received: 9"):
        optimizer.apply(rows, tables)
    assert_identical(tables, [np.ones((3, 1)), np.ones((9, 1))])


def test_the_host_s_copy_of_a_counter_follows_every_assignment(as_if_on_a_device):
    as_if_on_a_device()
    optimizer, weight = SGD(), variable(0.0)
    optimizer.apply([tensor(1)], [weight])
    counter = optimizer.iterations
    for count, assign in enumerate([counter.assign, counter.value.detach().fill_], start=7):
        assign(count)
        assert native.read_counter(counter) == count
        optimizer.apply([tensor(1)], [weight])
        assert counter.numpy() == count + 1
    optimizer.stateless_apply([v.value for v in optimizer.variables], [tensor(1)], [weight.value])
    assert native.read_counter(counter) == 9


def like_tables(count, rows=5):
    """Their lengths differ. Ids repeat, cancel and name the last row; one table has none."""
    generator, steps = np.random.default_rng(0), []
    tables = [variable(generator.normal(size=(rows + n, 4))) for n in range(count)]
    for _ in range(4):
        ids = [generator.integers(0, rows + n, 3 * n) for n in range(count)]
        values = [generator.integers(-1, 2, (len(own), 1)) * np.ones(4) for own in ids]
        steps.append(
            [Rows(tensor(i, "int32"), tensor(v)) for i, v in zip(ids, values, strict=True)]
        )
    return tables, steps


@pytest.mark.parametrize("is_on_device", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"catch_up": True, "weight_decay": 0.5}, {"state_dtype": "bfloat16"}], ids=str
)
def test_like_tables_together_equal_each_alone(options, is_on_device, as_if_on_a_device):
    def outcome(places):
        tables, steps = like_tables(4)
        optimizer = Adam(0.1, lazy=True, jit_compile=False, **options)
        for gradients in steps:
            optimizer.apply([gradients[n] for n in places], [tables[n] for n in places])
        return snapshot([tables[n] for n in places])

    alone = [outcome([place])[0] for place in range(4)]
    if is_on_device:
        as_if_on_a_device()
    assert_close(outcome(range(4)), alone)


def test_a_rule_that_looks_across_rows_sees_one_table_at_a_time():
    class Centered(SGD):
        def rule(self, gradient, weight, state, step):
            return weight - (gradient - gradient.mean()), state

    tables = [variable(np.zeros((2, 1))), variable(np.zeros((2, 1)))]
    rows = [Rows(tensor([0, 1], "int32"), tensor(x)) for x in ([[1], [3]], [[10], [30]])]
    Centered(lazy=True, jit_compile=False).apply(rows, tables)
    assert_identical(tables, [[[1], [-1]], [[10], [-10]]])


@pytest.mark.parametrize("is_on_device", [False, True])
def test_many_tables_take_half_the_operations_of_sparse_adam(is_on_device, as_if_on_a_device):
    def operations_in_second_step(step):
        step()
        with OperationCount() as counted:
            step()
        return counted.count

    ids, values = torch.tensor([[1, 3, 1]]), torch.ones(3, 4)
    gradient = torch.sparse_coo_tensor(ids, values, (9, 4), check_invariants=False)
    theirs = [torch.nn.Parameter(torch.ones(9, 4)) for _ in range(26)]
    for table in theirs:
        table.grad = gradient
    peer = operations_in_second_step(torch.optim.SparseAdam(theirs).step)
    if is_on_device:
        as_if_on_a_device()
    tables, optimizer = [variable(np.ones((9, 4))) for _ in theirs], LazyAdam(jit_compile=False)
    ours = operations_in_second_step(lambda: optimizer.apply([gradient] * 26, tables))
    assert 0 < ours <= peer / 2
