"""Turning any checkpoint into one plain Keras file."""

import os
import tempfile
from pathlib import Path

from talweg.store import files
from talweg.store.formats import keras_file
from talweg.store.formats.contents import MEMBERS, METADATA, Contents, LazyArrays


def export(contents: Contents, path: str | os.PathLike[str]) -> None:
    path, arrays = Path(path).expanduser(), contents.arrays
    if not path.name.endswith((".keras", ".weights.h5")):
        raise ValueError(f"`path` must end in `.keras` or `.weights.h5`. Received: {str(path)!r}")
    if path.suffix == ".keras" and METADATA not in arrays:
        raise ValueError(
            'This checkpoint was saved with `save_format="weights"`, so it has no architecture. '
            f"Export it to a `.weights.h5` file. Received: {str(path)!r}"
        )
    keys = [key for key in arrays if path.suffix == ".keras" or not key.startswith(MEMBERS)]
    plain = Contents(LazyArrays(keys, contents.lazily), contents.layer_names, contents.manifest)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        keras_file.write(plain, Path(scratch, path.name))
        files.publish(Path(scratch, path.name), path)
