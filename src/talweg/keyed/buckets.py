"""Where a key may lie in a directory, and where it does; see `kernels.places`."""

from keras import ops

from talweg.backend import Tensor, Variable, native
from talweg.kernels.places import BUCKET, COUNT, FIELDS, HIGH, LOW, MIX_FACTORS, MIX_OFFSET, SEEN


def _shifted(x: Tensor, bits: int) -> Tensor:
    """To the right, without the sign, by operators that NumPy and every export format have."""
    return x // 2**bits % 2 ** (32 - bits)


def _mixed(x: Tensor) -> Tensor:
    for bits, factor in zip((16, 15), MIX_FACTORS, strict=True):
        x = (x ^ _shifted(x, bits)) * factor
    return x ^ _shifted(x, 16)


def buckets_of(keys: Tensor, bucket_count: int) -> tuple[Tensor, Tensor]:
    """Of an int32 tensor or array of shape `(n, 2)`."""
    hashed = _mixed(keys[:, LOW] ^ _mixed(keys[:, HIGH] + MIX_OFFSET))
    first = _shifted(hashed, 2) % bucket_count
    gap = _shifted(_mixed(hashed + MIX_OFFSET), 2) % max(bucket_count - 1, 1)
    return first, (first + gap + 1) % bucket_count


def places_in(buckets: Tensor) -> Tensor:
    """From two buckets for each key, to all their places."""
    places = ops.expand_dims(buckets * BUCKET, -1) + ops.arange(BUCKET, dtype="int32")
    return ops.reshape(places, (-1, 2 * BUCKET))


def candidates(directory: Variable, keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each key's two buckets, their places, and what those hold."""
    buckets = ops.stack(buckets_of(keys, directory.shape[0] // BUCKET), axis=1)
    places = places_in(buckets)
    held = native.read_rows(directory, ops.reshape(places, (-1,)))
    return buckets, places, ops.reshape(held, (-1, 2 * BUCKET, len(FIELDS)))


def _own(places: Tensor, held: Tensor, keys: Tensor, is_taken: Tensor) -> Tensor:
    is_own = (held[..., LOW] == keys[:, LOW, None]) & (held[..., HIGH] == keys[:, HIGH, None])
    return ops.max(ops.where(is_own & is_taken, places, -1), axis=1)


def places_of(keys: Tensor, places: Tensor, held: Tensor) -> Tensor:
    """Among each key's places, the one that it holds, if only as a stranger; or -1."""
    return _own(places, held, keys, held[..., SEEN] != 0)


def rows_of(directory: Variable, keys: Tensor) -> Tensor:
    _, places, held = candidates(directory, keys)
    return _own(places, held, keys, held[..., COUNT] > 0)
