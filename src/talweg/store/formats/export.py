"""Turning any checkpoint into one file: a plain Keras file, or one of what was trained."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from talweg.store import files
from talweg.store.formats import inference, keras_file, trained_file
from talweg.store.formats.contents import MEMBERS, METADATA, Contents, LazyArrays

_LIVE_WEIGHTS = (
    "The exported file has the live weights, and not their averages, which were not in the model "
    "when this checkpoint was saved. For the averages, restore it, save within "
    "`with optimizer.averaged():`, and export that checkpoint."
)


def export(
    contents: Contents,
    path: str | os.PathLike[str],
    with_optimizer: bool = True,
    trained_only: bool = False,
) -> list[str]:
    """Returns what the user should be warned of."""
    path, notes = Path(path).expanduser(), list[str]()
    if trained_only:
        if not path.name.endswith(trained_file.SUFFIX):
            raise ValueError(
                "Keras cannot load a file of only what was trained, so `path` must end in "
                f"`{trained_file.SUFFIX}`. Received: {str(path)!r}"
            )
        chosen = trained_file.trained_part(contents)
    else:
        chosen = _keras_part(contents, path, with_optimizer, notes.append)
    if (trained_only or not with_optimizer) and inference.has_averages_aside(contents):
        notes.append(_LIVE_WEIGHTS)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        keras_file.write(chosen, Path(scratch, path.name))
        files.publish(Path(scratch, path.name), path)
    return notes


def _keras_part(
    contents: Contents, path: Path, with_optimizer: bool, warn: Callable[[str], None]
) -> Contents:
    if not path.name.endswith((".keras", ".weights.h5")):
        raise ValueError(f"`path` must end in `.keras` or `.weights.h5`. Received: {str(path)!r}")
    if path.suffix == ".keras" and METADATA not in contents.arrays:
        raise ValueError(
            'This checkpoint was saved with `save_format="weights"`, so it has no architecture. '
            f"Export it to a `.weights.h5` file. Received: {str(path)!r}"
        )
    keys = [k for k in contents.arrays if path.suffix == ".keras" or not k.startswith(MEMBERS)]
    plain = replace(contents, arrays=LazyArrays(keys, contents.lazily), known_digests={})
    return plain if with_optimizer else inference.for_inference(plain, warn)
