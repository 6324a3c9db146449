"""From a checkpoint's contents to the folder: as a whole file, or as a delta."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from talweg.store.files import CheckpointError
from talweg.store.folder import Folder
from talweg.store.formats import keras_file
from talweg.store.formats.baseline import Baseline, Link
from talweg.store.formats.contents import Contents
from talweg.store.formats.delta_file import Chain
from talweg.store.formats.opening import Opened
from talweg.store.names import delta_suffix
from talweg.store.ranking import Candidate
from talweg.store.reading import View, file_of

Put = Callable[[str, Callable[[Path], None]], Candidate | None]
"""Puts a file in the folder, given its suffix and the function that writes it."""

Write = Callable[[Put], Candidate | None]

BASE_SUFFIX = ".weights.h5"
_NO_BASELINE = Baseline((), {})


class WholeFiles:
    def __init__(self, folder: Folder, suffix: str) -> None:
        self._folder, self._suffix = folder, suffix

    def prepare(self, contents: Contents, name: str, detach: bool) -> Write:
        """With `detach`, what is returned may be called in any thread while training goes on."""
        write = partial(keras_file.write, contents.detached() if detach else contents)
        has_parts = contents.part is not None  # and so is no archive that Keras could load
        return lambda put: put(BASE_SUFFIX if has_parts else self._suffix, write)

    def go_on_from(self, view: View, name: str, found: Opened | None) -> None:
        """This checkpoint has been resumed."""


class Deltas(WholeFiles):
    """Checkpoints with and without the optimizer make separate chains.

    Args:
        part: The number of the parts that this writes, in the place of main files.
    """

    def __init__(self, folder: Folder, part: int | None = None) -> None:
        super().__init__(folder, BASE_SUFFIX)
        self._part = part
        self._baselines: dict[tuple[str, bool], Baseline] = {}

    def prepare(self, contents: Contents, name: str, detach: bool) -> Write:
        series = name, contents.manifest["optimizer"] is not None
        with self._folder.reading(takes_lock=self._part is None) as view:
            baseline = self._baselines.pop(series, None) or self._found(view, *series)
            usable = self._usable_links(view, baseline)
        try:
            following, delta = baseline.plan(contents, usable)
        except OSError as error:
            raise CheckpointError(
                f"Could not keep the rows' hashes in a temporary file: {error}. Set `TMPDIR` to a "
                "folder with room. The checkpoints are as they were."
            ) from error
        contents.known_digests.update(following.digests())
        delta = delta.detached() if delta and detach else delta
        write_base = None if delta else super().prepare(contents, name, detach)

        def write(put: Put) -> Candidate | None:
            if delta:
                saved = put(delta_suffix(following.links[-1].file), delta.write)
            else:
                saved = write_base and write_base(put)
            with suppress(OSError):  # without a baseline, the next save finds one in the folder
                if saved is not None:
                    links = [*following.links, self._link(file_of(saved))]
                    self._baselines[series] = Baseline(links, following.tracks)
            return saved

        return write

    def _own_file(self, view: View, candidate: Candidate) -> Candidate | None:
        return candidate if self._part is None else view.parts(candidate).get(self._part)

    def go_on_from(self, view: View, name: str, found: Opened | None) -> None:
        """A resume may have passed over damage that no stamp shows."""
        own = found and self._own_file(view, found.candidate)
        files, chain = view.chain(own) if own else [], found and found.chains.get(self._part)
        self._baselines = {
            series: baseline
            for series, baseline in self._baselines.items()
            if series[0] != name or [link.file for link in baseline.links] == files
        }
        if chain and not view.place.has_lock:  # later, the files would have to be fetched again
            series = name, chain.contents.manifest["optimizer"] is not None
            self._baselines[series] = Baseline.of_chain(chain, list(map(self._link, files)))

    def _link(self, file: str) -> Link:
        return Link(file, self._folder.place.stamp(file), self._folder.place.size(file))

    def _usable_links(self, view: View, baseline: Baseline) -> int:
        for count, link in enumerate(baseline.links):
            with suppress(FileNotFoundError):
                if link.file in view.index.files and view.place.stamp(link.file) == link.stamp:
                    continue
            return count
        return len(baseline.links)

    def _found(self, view: View, name: str, has_optimizer: bool) -> Baseline:
        """Of a checkpoint that an earlier process has left. Any will do, as content is compared."""
        roles = ("latest", "kept", "best") if has_optimizer else ("best", "latest", "kept")
        candidate = next((c for role in roles for c in view.candidates(name, role)), None)
        own = candidate and self._own_file(view, candidate)
        if candidate is None or own is None or view.damage(own, parts=()):
            return _NO_BASELINE
        try:
            with closing(Chain(view.fetch(own), view.may_be_adopted(candidate))) as chain:
                if (chain.contents.manifest["optimizer"] is not None) != has_optimizer:
                    return _NO_BASELINE
                return Baseline.of_chain(chain, list(map(self._link, view.chain(own))))
        except ValueError:
            return _NO_BASELINE
