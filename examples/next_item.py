"""Train SASRec (Kang and McAuley, 2018) to predict each user's next item, by a sampled softmax.

The file has a user and an item on each line, both from 1, in each user's order of time. Each user's
last item is the test, and the one before is the validation. All items that the user has not seen
are ranked. The sizes are those of Klenitskiy and Vasilev (2023).
"""

import argparse
import time

import talweg  # isort: skip  (before Keras, so that it can choose an installed back end)
import keras
import numpy as np
from keras import layers, ops

WIDTH, BLOCKS, DROPOUT, USERS_A_BATCH, SHOWN = 64, 2, 0.1, 128, 10
# Most histories are short. Each of these lengths is compiled once.
LENGTHS = (3, 5, 9, 18, 50)
KINDS = {"dense": {}, "lazy": {"lazy": "items"}, "caught-up": {"lazy": "items", "catch_up": True}}


def small():
    return keras.initializers.RandomNormal(stddev=0.02)


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(1, WIDTH, kernel_initializer=small())
        self.hidden = layers.Dense(WIDTH, "relu", kernel_initializer=small())
        self.out = layers.Dense(WIDTH, kernel_initializer=small())
        self.norms = [layers.LayerNormalization() for _ in range(2)]
        self.dropout, self.supports_masking = layers.Dropout(DROPOUT), True

    def call(self, x):
        seen = self.norms[0](x)
        x = x + self.dropout(self.attention(seen, seen, use_causal_mask=True))
        return x + self.dropout(self.out(self.hidden(self.norms[1](x))))


class SASRec(keras.Model):
    """Histories are padded with 0 at their ends, which causal attention never looks at."""

    def __init__(self, item_count, sampled, frequencies=None):
        super().__init__()
        self.items = layers.Embedding(item_count, WIDTH, small(), mask_zero=True, name="items")
        self.places = self.add_weight(
            shape=(LENGTHS[-1], WIDTH), initializer=small(), name="places"
        )
        self.dropout, self.norm = layers.Dropout(DROPOUT), layers.LayerNormalization()
        self.blocks = [Block() for _ in range(BLOCKS)]
        self.softmax = talweg.layers.SampledSoftmax(self.items, sampled, frequencies)

    def queries(self, history):
        x = self.dropout(self.items(history) * WIDTH**0.5 + self.places[: ops.shape(history)[1]])
        for block in self.blocks:
            x = block(x)
        return self.norm(x)

    def call(self, inputs, training=False):
        history, following = inputs
        return self.softmax(self.queries(history), following, training=training)

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        # Over a fixed number, so that a label counts alike in batches of short and long histories.
        return ops.sum(y_pred) / (6 * USERS_A_BATCH)


class Ranker(keras.Model):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def call(self, history):
        last = ops.count_nonzero(history, axis=1) - 1
        queries = ops.take_along_axis(self.model.queries(history), last[:, None, None], axis=1)
        return self.model.softmax.top_k(queries[:, 0], SHOWN + LENGTHS[-1])[1]


def read_sequences(path):
    """Each user's items, and the number of rows that a table of items needs."""
    users, items = np.loadtxt(path, "int32", unpack=True)
    order = np.argsort(users, kind="stable")
    sequences = np.split(items[order], np.flatnonzero(np.diff(users[order])) + 1)
    return [each for each in sequences if len(each) > 3], int(items.max()) + 1


def in_batches(sequences, generator, more=0):
    """Users with histories of like lengths, and those padded to one of `LENGTHS` plus `more`."""
    kinds = np.searchsorted(LENGTHS[:-1], [len(each) - more for each in sequences])
    for kind, length in enumerate(LENGTHS):
        users = generator.permutation(np.flatnonzero(kinds == kind))
        padded = keras.utils.pad_sequences(
            [sequences[user] for user in users], length + more, padding="post"
        )
        for start in range(0, len(users), USERS_A_BATCH):
            places = np.arange(start, start + USERS_A_BATCH)  # the last batch is filled up
            yield users[start : start + USERS_A_BATCH], padded.take(places, axis=0, mode="wrap")


def train_an_epoch(model, sequences, generator):
    batches = [batch for _, batch in in_batches(sequences, generator, more=1)]
    for place in generator.permutation(len(batches)):
        model.train_on_batch((batches[place][:, :-1], batches[place][:, 1:]))


def ndcg(ranker, sequences, generator):
    """For each sequence's last item."""
    gains = []
    for users, batch in in_batches([each[:-1] for each in sequences], generator):
        for user, ranked in zip(users, ranker.predict_on_batch(batch), strict=False):
            *seen, wanted = sequences[user]
            shown = ranked[~np.isin(ranked, seen)][:SHOWN]
            gains.append(np.sum((shown == wanted) / np.log2(np.arange(len(shown)) + 2)))
    return np.mean(gains)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="the file of interactions")
    parser.add_argument("--kind", choices=KINDS, default="caught-up", help="of AdamW")
    parser.add_argument("--weight-decay", type=float, default=0.0)
    parser.add_argument("--sampled", type=int, default=3000, help="negatives for each batch")
    parser.add_argument("--epochs", type=int, default=9)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    keras.utils.set_random_seed(arguments.seed)
    generator = np.random.default_rng(arguments.seed)

    sequences, item_count = read_sequences(arguments.path)
    model = SASRec(item_count, arguments.sampled)
    model.compile(talweg.optimizers.AdamW(0.001, arguments.weight_decay, **KINDS[arguments.kind]))
    ranker, best, seconds = Ranker(model), (-1.0, None), 0.0
    for epoch in range(1, arguments.epochs + 1):
        start = time.perf_counter()
        train_an_epoch(model, [each[:-2] for each in sequences], generator)
        seconds += time.perf_counter() - start
        score = ndcg(ranker, [each[:-1] for each in sequences], generator)
        print(f"epoch {epoch}: validation NDCG@{SHOWN} {score:.4f}, {seconds:.0f} s", flush=True)
        best = max(best, (score, model.get_weights()), key=lambda pair: pair[0])
    model.set_weights(best[1])
    print(f"test NDCG@{SHOWN}: {ndcg(ranker, sequences, generator):.4f}")


if __name__ == "__main__":
    main()
