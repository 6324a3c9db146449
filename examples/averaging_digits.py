"""Compare the raw, EMA and SWA weights of a batch-norm network on scikit-learn's digits.

The 1,797 images are those of Alpaydin and Kaynak (UCI, 1998).
"""

import argparse

import talweg  # isort: skip  (before Keras, so that it can choose an installed back end)
import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from talweg.optimizers import SGD, SWA, MovingAverage

BATCH_SIZE = 32


def network():
    layers = [keras.Input((64,))]
    for _ in range(2):
        layers += [keras.layers.Dense(64), keras.layers.BatchNormalization(), keras.layers.ReLU()]
    return keras.Sequential([*layers, keras.layers.Dense(10, activation="softmax")])


def run(seed, epochs):
    """One training run keeps both averages, so all scores come from the same trajectory."""
    keras.utils.set_random_seed(seed)
    images, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(images / 16, labels, train_size=896, random_state=seed)
    steps = len(x) // BATCH_SIZE
    ema = MovingAverage(SGD(0.1, momentum=0.9, weight_decay=5e-3), average_decay=0.99)
    swa = SWA(ema, start_averaging=steps * epochs // 2, average_period=steps)
    model = network()
    model.compile(swa, "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x, y, BATCH_SIZE, epochs, verbose=0)

    def score():
        return model.evaluate(test_x, test_y, batch_size=len(test_x), verbose=0)

    scores = {"raw": score()}
    trained = model.get_weights()
    for name, optimizer in [("EMA", ema), ("SWA", swa)]:
        with optimizer.averaged():
            scores[f"{name}, stale statistics"] = score()
            talweg.refresh_batch_norm(model, x, verbose=0)
            scores[f"{name}, refreshed"] = score()
        model.set_weights(trained)
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()
    runs = [run(seed, arguments.epochs) for seed in range(arguments.seeds)]
    print(f"Test scores, mean and standard deviation over {len(runs)} seeds")
    for name in runs[0]:
        loss, accuracy = np.array([scores[name] for scores in runs]).T
        wins = sum(scores[name][0] < scores["raw"][0] for scores in runs)
        print(
            f"{name:<24} loss {loss.mean():.3f} ± {loss.std():.3f}   "
            f"accuracy {accuracy.mean():.1%} ± {accuracy.std():.1%}   "
            + (f"lower loss than raw on {wins}" if name != "raw" else "")
        )


if __name__ == "__main__":
    main()
