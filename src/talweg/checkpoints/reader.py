"""Opening the checkpoints of a folder."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from talweg._core.keras_hooks.watching import own_writes
from talweg.backend import native
from talweg.checkpoints import bars, soup
from talweg.checkpoints.loading import Checkpoint
from talweg.checkpoints.writer import Writer
from talweg.store.formats import opening
from talweg.store.formats.writing import Deltas
from talweg.store.ranking import Candidate


class Reader:
    """The reading half of a `ModelSaver`.

    Args:
        writer: Its next delta goes on from the checkpoint that is resumed.
    """

    def __init__(self, writer: Writer, report: Callable[[str], None]) -> None:
        self._folder, self._files, self._report = writer.folder, writer.files, report
        self._verbose = writer.verbose

    def listed(self, name: str, role: str) -> list[Candidate]:
        with self._folder.reading() as view:
            return view.candidates(name, role)

    @contextmanager
    def newest(self, model: Any, name: str = "model") -> Iterator[Checkpoint | None]:
        """The lock is not held within, where workers may have to create variables together."""
        native.wait_for_workers(model)  # the first may still be saving
        with bars.showing(self._verbose):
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
        with bars.showing(self._verbose):
            with self._folder.reading() as view:
                chain = opening.opened(view, candidate)
            with closing(chain):
                yield Checkpoint(candidate, chain.contents)

    def average(
        self, model: Any, candidates: list[Candidate], scorer: Callable[[Any], float] | None
    ) -> list[Candidate]:
        with bars.showing(self._verbose), self._folder.reading() as view:

            def load(candidate: Candidate) -> None:
                with closing(opening.opened(view, candidate)) as chain:
                    Checkpoint(candidate, chain.contents).load_for_averaging(model)

            for candidate in candidates:
                with closing(opening.opened(view, candidate)) as chain:
                    Checkpoint(candidate, chain.contents).check_weights(model)
            original, is_better = soup.weights_of(model), self._folder.policy.is_better
            with own_writes():  # the optimizer's copies follow only the result
                try:
                    mean, used = soup.mean_of(model, candidates, load, scorer, is_better)
                finally:
                    soup.set_weights(model, original)
        soup.set_weights(model, mean)
        return used
