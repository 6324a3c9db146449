"""`IgnoreMissing` against Keras's own losses and metrics on the observed labels alone."""

import inspect
import json

import keras
import numpy as np
import pytest
from numpy import nan

from support.arrays import (
    BACKEND,
    ON_CPU,
    assert_close,
    assert_identical,
    gradients_of,
    tensor,
    to_numpy,
)
from support.catalogue import cases, in_full
from talweg import losses, metrics

N, K = 12, 6  # more classes than the 5 of a top-k function
RANDOM = np.random.default_rng(0)
SCORES = RANDOM.dirichlet(np.ones(K), N).astype("float32")
CLASSES = np.arange(N) % K
ONE_HOT = np.eye(K, dtype="float32")[CLASSES]
WEIGHTS = RANDOM.integers(1, 4, N).astype("float32")
GAPS = np.zeros((N, K), bool)
GAPS[[0, 1, 1, 7, 9], [0, 1, 2, 2, 0]] = GAPS[4:6] = True
WHOLE = ~GAPS.any(1)
ARGUMENTS = {
    "precision": 0.5, "recall": 0.5, "sensitivity": 0.5, "specificity": 0.5,
    "num_classes": K, "target_class_ids": [0, 1], "q": 0.5,
}  # fmt: skip
REFUSED = {"CTC", "ctc", "Circle", "circle", "Mean", "Sum"}
ONE_OF_EACH_KIND = {"MeanSquaredError", "binary_crossentropy", "SparseCategoricalCrossentropy"}
ONE_OF_EACH_KIND |= {"Dice", "Precision", "PearsonCorrelation", "CTC", "Sum"}
NOT_WRAPPABLE = {"Loss", "Metric", "MeanMetricWrapper", "get", "serialize", "deserialize"}


def exported(module):
    names = [n for n, x in vars(module).items() if inspect.isclass(x) or inspect.isfunction(x)]
    return sorted(
        set(names) - NOT_WRAPPABLE - {"categorical_generalized_cross_entropy"}
    )  # needs `q`


def made(module, name, **extra):
    source = getattr(module, name)
    if not inspect.isclass(source):
        return source
    parameters = inspect.signature(source.__init__).parameters
    required = {
        n: ARGUMENTS[n] for n, p in parameters.items() if p.default is p.empty and n in ARGUMENTS
    }
    return source(**required, **({"k": 2} if "k" in parameters else {}), **extra)


def case(name):
    """Labels with gaps, predictions, and the observed (labels, predictions, weights) alone."""
    name = name.lower().replace("_", "")
    if "sparse" in name or "generalized" in name:
        return np.where(WHOLE, CLASSES, nan), SCORES, [x[WHOLE] for x in (CLASSES, SCORES, WEIGHTS)]
    scores = np.round(SCORES) if name in ("accuracy", "iou", "meaniou") else SCORES
    labels = np.where(GAPS, nan, ONE_HOT)
    vector = ("categorical", "cosine", "kl", "correlation", "onehot", "f1", "fbeta")
    if any(word in name for word in vector):
        return labels, scores, [x[WHOLE] for x in (ONE_HOT, scores, WEIGHTS)]
    weights = np.broadcast_to(WEIGHTS[:, None], GAPS.shape)[~GAPS]
    return labels, scores, [ONE_HOT[~GAPS][:, None], scores[~GAPS][:, None], weights]


def round_trip(wrapper):
    stored = json.dumps(keras.saving.serialize_keras_object(wrapper))
    return keras.saving.deserialize_keras_object(json.loads(stored))


@pytest.mark.parametrize("name", cases(exported(keras.losses), quick=ONE_OF_EACH_KIND))
@pytest.mark.in_turn
def test_every_keras_loss_is_right_or_refused(name):
    loss = made(keras.losses, name)
    if name in REFUSED:
        with pytest.raises(ValueError, match="cannot wrap"):
            losses.IgnoreMissing(loss)
        return
    wrapper = round_trip(losses.IgnoreMissing(loss))
    labels, scores, (kept_labels, kept_scores, kept_weights) = case(name)
    expected = to_numpy(loss(tensor(kept_labels), tensor(kept_scores))).mean()
    assert_close([wrapper(labels, scores)], [expected])
    if inspect.isclass(getattr(keras.losses, name)) and name not in ("Dice", "Tversky"):
        weighted = loss(kept_labels, kept_scores, kept_weights)
        assert_close([wrapper(labels, scores, WEIGHTS)], [weighted])

    unlabelled = np.where(GAPS.all(1, keepdims=True), nan, scores)
    (gradient,) = gradients_of(lambda p: wrapper(labels, p), tensor(unlabelled))
    assert np.isfinite(to_numpy(gradient)).all()
    assert not to_numpy(gradient)[GAPS].any()
    nothing = labels * nan
    assert_identical([wrapper(nothing, scores)], [0])
    assert_identical(gradients_of(lambda p: wrapper(nothing, p), tensor(scores)), [scores * 0])
    diverged = np.where(np.arange(N)[:, None] == 2, nan, scores)
    if BACKEND == "torch" and name.lower().startswith("binary"):  # as Keras's own does there
        if ON_CPU:  # CUDA's assertion would break the device for all later tests
            with pytest.raises(RuntimeError, match="between 0 and 1"):
                wrapper(labels, diverged)
    else:
        assert np.isnan(to_numpy(wrapper(labels, diverged)))


def over_batches(metric, labels, scores, weights):
    metric.update_state(labels[6:], scores[6:])
    metric.reset_state()
    for part in (slice(4), slice(4, 6), slice(6, N)):  # the second has no label at all
        metric.update_state(labels[part], scores[part], None if weights is None else weights[part])
    return metric.result()


@pytest.mark.filterwarnings("ignore:You are passing weight")
@pytest.mark.parametrize(
    "name", cases([n for n in exported(keras.metrics) if n != "R2Score"], quick=ONE_OF_EACH_KIND)
)
@pytest.mark.in_turn
def test_every_keras_metric_is_right_or_refused(name):
    if name in REFUSED:
        with pytest.raises(ValueError, match="cannot wrap"):
            metrics.IgnoreMissing(made(keras.metrics, name))
        return
    labels, scores, kept = case(name)
    for weights in (None, WEIGHTS):
        peer = made(keras.metrics, name)
        wrapper = round_trip(metrics.IgnoreMissing(peer))
        if inspect.isfunction(peer):
            peer = keras.metrics.MeanMetricWrapper(peer)
        peer.update_state(tensor(kept[0]), tensor(kept[1]), None if weights is None else kept[2])
        assert_close([over_batches(wrapper, labels, scores, weights)], [peer.result()])


@pytest.mark.stack
@pytest.mark.parametrize(
    ("make", "make_for_one", "combine"),
    [
        (keras.metrics.R2Score, keras.metrics.R2Score, np.mean),
        in_full(
            lambda: keras.metrics.AUC(multi_label=True), keras.metrics.AUC, np.mean, on=["jax"]
        ),
        (lambda: keras.metrics.Recall(class_id=1), keras.metrics.Recall, lambda x: x[1]),
        (lambda: keras.metrics.F1Score(threshold=0.3),) * 2 + (np.ravel,),
    ],
)
def test_metrics_that_keep_columns_apart(make, make_for_one, combine):
    columns = [
        to_numpy(make_for_one()(ONE_HOT[seen, k, None], SCORES[seen, k, None], WEIGHTS[seen]))
        for k, seen in enumerate(~GAPS.T)
    ]
    result = over_batches(
        metrics.IgnoreMissing(make()), np.where(GAPS, nan, ONE_HOT), SCORES, WEIGHTS
    )
    assert_close([result], [combine(columns)])


@pytest.mark.stack
@pytest.mark.parametrize("average", [None, "micro", "macro", "weighted"])
def test_f_scores_take_a_weight_for_each_entry(average):
    weights = np.outer(WEIGHTS, np.arange(1, K + 1)) * ~GAPS
    axis, chosen = (None if average == "micro" else 0), SCORES > 0.2
    hits, wanted, offered = ((x * weights).sum(axis) for x in (chosen * ONE_HOT, ONE_HOT, chosen))
    scores = 5 * hits / np.maximum(4 * wanted + offered, 1e-9)
    expected = np.average(scores, weights=wanted if average == "weighted" else None)
    metric = metrics.IgnoreMissing(keras.metrics.FBetaScore(average, 2.0, 0.2))
    result = over_batches(metric, np.where(GAPS, nan, ONE_HOT), SCORES, weights)
    assert_close([result], [expected if average else scores])


@pytest.mark.stack
def test_adjusted_r2_counts_the_samples_that_have_a_label():
    labels = np.where(GAPS, nan, ONE_HOT)[:, :3]
    errors = np.nanmean((labels - SCORES[:, :3]) ** 2, 0) / np.nanvar(labels, 0)
    samples = np.isfinite(labels).any(1).sum()
    metric = metrics.IgnoreMissing(keras.metrics.R2Score(num_regressors=2))
    expected = 1 - errors.mean() * (samples - 1) / (samples - 2 - 1)
    assert_close([over_batches(metric, labels, SCORES[:, :3], None)], [expected])


@pytest.mark.stack
def test_a_metric_along_another_axis():
    metric, cosine = keras.metrics.CosineSimilarity(axis=0), keras.metrics.CosineSimilarity()
    result = metrics.IgnoreMissing(metric)(np.where(GAPS, nan, ONE_HOT).T, SCORES.T)
    assert_close([result], [cosine(ONE_HOT[WHOLE], SCORES[WHOLE])])


def test_metrics_that_compare_a_sample_s_scores_ignore_the_whole_sample():
    labels = np.where(GAPS, nan, ONE_HOT)
    wrapper = metrics.IgnoreMissing(keras.metrics.Precision(top_k=1))
    expected = keras.metrics.Precision(top_k=1)(ONE_HOT[WHOLE], SCORES[WHOLE])
    assert_close([wrapper(labels, SCORES)], [expected])
    wrapper = metrics.IgnoreMissing(keras.metrics.MeanIoU(K, sparse_y_pred=False), missing_value=-1)
    expected = keras.metrics.MeanIoU(K)(CLASSES[WHOLE], SCORES[WHOLE].argmax(1))
    assert_close([wrapper(np.where(WHOLE, CLASSES, -1), SCORES)], [expected])


def test_accuracy_goes_by_shape_as_in_compile():
    for labels, scores in [
        ([1, 0, -1], [[0.9], [0.8], [0.1]]),
        ([1, 0, -1], [0.9, 0.8, 0.1]),
        ([1, 0, -1], [[0, 1]] * 3),
        ([[1], [0], [-1]], [[0, 1]] * 3),
        ([[0, 1], [1, 0], [0, -1]], [[0, 1]] * 3),
    ]:
        metric = round_trip(metrics.IgnoreMissing("accuracy", missing_value=-1))
        assert_close([metric(np.array(labels), tensor(scores))], [0.5])


def test_the_gradient_of_a_squared_error():
    loss = losses.IgnoreMissing("mse")
    assert_close(gradients_of(lambda p: loss([1, nan, 3], p), tensor([0, 0, 0])), [[-1, 0, -3]])


REDUCTIONS = {
    "sum_over_batch_size": 47 / 3,
    "mean": 47 / 3,
    "mean_with_sample_weight": 47 / 7,
    "sum": 37,
    "none": [10, 27, 0],
    None: [10, 27, 0],
}


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_every_reduction(reduction):
    inner = keras.losses.MeanSquaredError(reduction)
    labels, weights = [[1, 3], [nan, 3], [nan, np.inf]], [2, 3, nan]
    assert_close(
        [losses.IgnoreMissing(inner)(labels, np.zeros((3, 2)), weights)], [REDUCTIONS[reduction]]
    )


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("name", ["Huber", "CategoricalCrossentropy"])
def test_without_gaps_masks_and_weights_count_as_in_keras(name, reduction):
    inner, scores = made(keras.losses, name, reduction=reduction), SCORES.reshape(4, 3, K).copy()
    scores[0, 1:] = scores[2, 2] = 0.125
    masked = keras.layers.Masking(0.125)(scores)
    masked = keras.layers.Activation("softmax")(masked)
    arguments = ONE_HOT.reshape(4, 3, K), masked, WEIGHTS.reshape(4, 3)
    assert_close([losses.IgnoreMissing(inner)(*arguments)], [inner(*arguments)])
    metric = keras.metrics.MeanAbsoluteError
    assert_close([metrics.IgnoreMissing(metric())(*arguments)], [metric()(*arguments)])


def test_other_axes_integer_labels_and_ignore_class():
    wrap, bce = losses.IgnoreMissing, keras.losses.BinaryCrossentropy
    labels = np.where(GAPS, nan, ONE_HOT)
    for cls in (bce, keras.losses.CategoricalCrossentropy):
        transposed = wrap(cls(axis=0, reduction="none"))(labels.T, SCORES.T, WEIGHTS)
        assert_close([transposed], [wrap(cls(reduction="none"))(labels, SCORES, WEIGHTS)])
    inner = keras.losses.SparseCategoricalCrossentropy(ignore_class=2)
    for shape in [(N,), (N, 1)]:
        actual = wrap(inner, missing_value=-1)(np.where(WHOLE, CLASSES, -1).reshape(shape), SCORES)
        assert_close([actual], [inner(CLASSES[WHOLE], SCORES[WHOLE])])


def test_a_saturated_sigmoid_counts_as_in_keras():
    scores = keras.activations.sigmoid(tensor([[40], [0]]))
    alone = keras.activations.sigmoid(tensor([[40]]))
    expected = keras.losses.BinaryCrossentropy()(tensor([[0]]), alone)
    assert_close([losses.IgnoreMissing("binary_crossentropy")([0, nan], scores)], [expected])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_precisions(dtype, request):
    if dtype == "float64":
        request.getfixturevalue("float64")
    labels = np.resize([2.0, nan], (70_000, 2))
    value = losses.IgnoreMissing("mae", dtype=dtype)(labels, tensor(np.ones((70_000, 2)), dtype))
    assert keras.backend.standardize_dtype(value.dtype) == dtype
    assert_identical([value], [1])
    assert_identical(
        [metrics.IgnoreMissing("mae")(labels, tensor(np.ones((70_000, 2)), dtype))], [1]
    )


def cubed(y_true, y_pred):
    return keras.ops.mean(keras.ops.abs(y_true - y_pred) ** 3, axis=-1)


@pytest.mark.parametrize("module", [losses, metrics])
def test_a_function_of_one_s_own_must_say_what_a_gap_means(module):
    labels, zeros = np.array([[1, 3], [nan, 2]]), np.zeros((2, 2))
    assert_close([module.IgnoreMissing(cubed, "element")(labels, zeros)], [12])
    assert_close([module.IgnoreMissing(cubed, "sample")(labels, zeros)], [14])
    with pytest.raises(ValueError, match="Pass granularity='element'"):
        module.IgnoreMissing(cubed)
    with pytest.raises(ValueError, match="granularity='row'"):
        module.IgnoreMissing(cubed, "row")
    with pytest.raises(ValueError, match="granularity='element'"):
        module.IgnoreMissing("categorical_crossentropy", "element")
    with pytest.raises(TypeError, match="Received: 3"):
        module.IgnoreMissing(3)
    with pytest.raises(ValueError, match=r"y_pred of shape \(2, 3\)"):
        module.IgnoreMissing("mse")(labels, np.zeros((2, 3)))


@pytest.mark.parametrize("granularity", ["element", "sample"])
def test_a_loss_that_reduces_the_batch_is_refused(granularity):
    loss = losses.IgnoreMissing(lambda t, p: keras.ops.mean(t - p), granularity)
    with pytest.raises(ValueError, match=r"shape[ =]\(\)"):
        loss(ONE_HOT, SCORES)


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize("jit_compile", [True, False] if BACKEND == "tensorflow" else [True])
@pytest.mark.full("tensorflow", "torch")
def test_several_outputs_train_compiled_and_reload(jit_compile, tmp_path):
    x = keras.Input((K,))
    outputs = {
        "values": keras.layers.Dense(K, name="values", kernel_initializer="zeros")(x),
        "classes": keras.layers.Dense(K, "softmax", name="classes", kernel_initializer="zeros")(x),
    }
    model = keras.Model(x, outputs)
    model.compile(
        keras.optimizers.SGD(1.0),
        {
            "values": losses.IgnoreMissing("mse"),
            "classes": losses.IgnoreMissing("sparse_categorical_crossentropy", missing_value=-1),
        },
        metrics={
            "values": [
                metrics.IgnoreMissing(keras.metrics.R2Score()),
                metrics.IgnoreMissing("mae"),
            ],
            "classes": metrics.IgnoreMissing("accuracy", missing_value=-1),
        },
        jit_compile=jit_compile,
    )
    y = {"values": np.where(GAPS, nan, ONE_HOT), "classes": np.where(WHOLE, CLASSES, -1)}
    model.fit(ONE_HOT, y, batch_size=6, epochs=20, shuffle=False, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    loaded.jit_compile = False
    logs = loaded.evaluate(ONE_HOT, y, batch_size=5, verbose=0, return_dict=True)
    errors = np.abs(to_numpy(loaded(ONE_HOT)["values"]) - ONE_HOT)[~GAPS]
    assert logs["values_mae"] == pytest.approx(errors.mean(), rel=1e-4)
    assert logs["classes_accuracy"] == 1
    assert logs["values_r2_score"] > 0.9
