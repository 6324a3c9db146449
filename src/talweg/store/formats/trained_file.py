"""A file with only the weights that training changes, and the digests of the others."""

from talweg.store.formats.contents import DETAILS, Contents, LazyArrays, json_array
from talweg.store.formats.hashing import digest_of

SUFFIX = ".trained.h5"


def key_of(place: int) -> str:
    return f"trained/{place}"


def trained_part(contents: Contents) -> Contents:
    if "trained" not in contents.details:
        raise ValueError(
            "This checkpoint is from talweg 0.2 or earlier, which did not record what was trained. "
            "Restore it into its model, save that again, and export the new checkpoint."
        )
    trained, weights = contents.details["trained"], contents.details["weights"]
    keys = {key_of(entry["place"]): weights[entry["place"]] for entry in trained}
    if not keys:
        raise ValueError("The model of this checkpoint was frozen whole, so nothing was trained.")
    base = [
        None if key_of(place) in keys else digest_of(contents.lazily(key))
        for place, key in enumerate(weights)
    ]
    lookups = contents.details.get("lookups", [])
    keys |= {entry["tokens"]: entry["tokens"] for entry in lookups}
    details = json_array({"trained": trained, "base": base, "lookups": lookups})
    arrays = LazyArrays(
        [*keys, DETAILS], lambda k: contents.lazily(keys[k]) if k in keys else details
    )
    return Contents(arrays, {}, contents.manifest | {"optimizer": None})
