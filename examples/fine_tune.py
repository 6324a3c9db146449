"""Fine-tune an ImageNet ResNet-18 on a few of scikit-learn's digits, by the recipe and by AdamW.

docs/fine-tuning.md says what to install. It downloads the weights of Wightman, Touvron and Jégou
(2021), 47 MB. The 1,797 images are those of Alpaydin and Kaynak (UCI, 1998). Both methods train in
mixed precision, on two batches of 16 for an update. Start it again after a kill, and it goes on.
"""

import argparse
from pathlib import Path

import keras
import keras_hub
import numpy as np
from sklearn.datasets import load_digits

from talweg.callbacks import KeepCheckpoints, needed_by
from talweg.groups import layer_decay, no_decay
from talweg.optimizers import AdamW, Monitored, MovingAverage
from talweg.schedules import WarmupCosine

PRESET = "hf://timm/resnet18.a1_in1k"
SIDE, BATCH_SIZE, ACCUMULATED, WEIGHT_DECAY = 48, 16, 2, 0.05
TRAINING, VALIDATION, TEST = slice(320), slice(320, 640), slice(640, None)


def digits(seed):
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(labels))
    images = (images[order].reshape(-1, 8, 8, 1).repeat(3, -1) / 8 - 1).astype("float32")
    images = keras.ops.convert_to_numpy(keras.ops.image.resize(images, (SIDE, SIDE)))
    return [(images[part], labels[order][part]) for part in (TRAINING, VALIDATION, TEST)]


def new_model():
    backbone = keras_hub.models.Backbone.from_preset(PRESET)
    images = keras.Input((SIDE, SIDE, 3))
    features = keras.layers.GlobalAveragePooling2D()(backbone(images))
    return keras.Model(images, keras.layers.Dense(10, dtype="float32", name="head")(features))


def compile_with(model, optimizer):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"])


def by_plain_adamw(model, rate, training, folder, **arguments):
    adamw = keras.optimizers.AdamW(rate, WEIGHT_DECAY, gradient_accumulation_steps=ACCUMULATED)
    compile_with(model, adamw)
    best = keras.callbacks.EarlyStopping(patience=arguments["epochs"], restore_best_weights=True)
    return model.fit(*training, callbacks=[best], **arguments)


def by_the_recipe(model, rate, training, folder, **arguments):
    adamw = AdamW(
        WarmupCosine(rate, warmup=0.1),
        WEIGHT_DECAY,
        groups=[layer_decay(model, 0.9), no_decay(model)],
        global_clipnorm=1.0,
        gradient_accumulation_steps=ACCUMULATED,
    )
    compile_with(model, Monitored(MovingAverage(adamw, average_decay=0.9, dynamic_decay=True)))
    # The averaged weights need batch-norm statistics of their own.
    callbacks = needed_by(model.optimizer, refresh_data=training[0])
    keeper = KeepCheckpoints(folder, keep_best=1, best_weights_only=True)
    return keeper.fit(model, *training, callbacks=callbacks, restore_best=True, **arguments)


def run(method, rate, seed, arguments):
    """The best epoch's validation loss, and then its test loss and accuracy."""
    keras.utils.set_random_seed(seed)
    model, (training, validation, test) = new_model(), digits(seed)
    folder = arguments.folder / f"rate-{rate:g}-epochs-{arguments.epochs}-seed-{seed}"
    options = {"batch_size": BATCH_SIZE, "epochs": arguments.epochs, "verbose": arguments.verbose}
    history = method(model, rate, training, folder, validation_data=validation, **options)
    return min(history.history["val_loss"]), *model.evaluate(*test, batch_size=128, verbose=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3, 1e-2])
    parser.add_argument("--folder", type=Path, default=Path("runs/fine_tune"))
    parser.add_argument("--verbose", type=int, default=0)
    arguments = parser.parse_args()
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    print(f"Test scores, mean and standard deviation over {arguments.seeds} seeds")
    for name, method in [("Plain AdamW", by_plain_adamw), ("The recipe", by_the_recipe)]:
        # Each gets the rate with the lowest validation loss on the first seed.
        first = {rate: run(method, rate, 0, arguments) for rate in arguments.rates}
        rate = min(first, key=first.get)
        others = [run(method, rate, seed, arguments) for seed in range(1, arguments.seeds)]
        _, loss, accuracy = np.transpose([first[rate], *others])
        print(
            f"{name:<14} rate {rate:<8g} loss {loss.mean():.3f} ± {loss.std():.3f}   "
            f"accuracy {accuracy.mean():.1%} ± {accuracy.std():.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
