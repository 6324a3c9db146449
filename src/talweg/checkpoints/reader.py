"""Opening the checkpoints of a folder."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from talweg._core.keras_hooks.watching import own_writes
from talweg.backend import native
from talweg.checkpoints import soup
from talweg.checkpoints.loading import Checkpoint
from talweg.store.folder import Folder
from talweg.store.formats import opening
from talweg.store.formats.writing import Deltas, WholeFiles
from talweg.store.ranking import Candidate


class Reader:
    """The reading half of a `ModelSaver`.

    Args:
        files: The writer's. Its next delta goes on from the checkpoint that is resumed.
    """

    def __init__(
        self, folder: Folder, files: Deltas | WholeFiles, report: Callable[[str], None]
    ) -> None:
        self._folder, self._files, self._report = folder, files, report

    def listed(self, name: str, role: str) -> list[Candidate]:
        with self._folder.reading() as view:
            return view.candidates(name, role)

    @contextmanager
    def newest(self, model: Any, name: str = "model") -> Iterator[Checkpoint | None]:
        """The lock is not held within, where workers may have to create variables together."""
        native.wait_for_workers(model)  # the first may still be saving
        with self._folder.reading(to_go_on=True) as view:
            found = opening.newest(view, name, self._report)
            if isinstance(self._files, Deltas):
                self._files.go_on_from(view, name, found)
        if found is None:
            yield None
            return
        with closing(found[1]) as chain:
            yield Checkpoint(found[0], chain.contents)

    @contextmanager
    def opened(self, candidate: Candidate) -> Iterator[Checkpoint]:
        with self._folder.reading() as view:
            chain = opening.opened(view, candidate)
        with closing(chain):
            yield Checkpoint(candidate, chain.contents)

    def average(
        self, model: Any, candidates: list[Candidate], scorer: Callable[[Any], float] | None
    ) -> list[Candidate]:
        with self._folder.reading() as view:

            def load(candidate: Candidate) -> None:
                with closing(opening.opened(view, candidate)) as chain:
                    Checkpoint(candidate, chain.contents).load_for_averaging(model)

            for candidate in candidates:
                with closing(opening.opened(view, candidate)) as chain:
                    Checkpoint(candidate, chain.contents).check_weights(model)
            original, is_better = model.get_weights(), self._folder.policy.is_better
            with own_writes():  # the optimizer's copies follow only the result
                try:
                    mean, used = soup.mean_of(model, candidates, load, scorer, is_better)
                finally:
                    model.set_weights(original)
        model.set_weights(mean)
        return used
