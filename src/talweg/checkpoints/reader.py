"""Opening the checkpoints of a folder."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from talweg._core.keras_hooks.watching import own_writes
from talweg.backend import processes
from talweg.checkpoints import bars, soup, teams
from talweg.checkpoints.loading import Checkpoint
from talweg.checkpoints.writer import Writer
from talweg.store.formats import opening
from talweg.store.ranking import Candidate
from talweg.store.reading import View
from talweg.store.team import Team


class Reader:
    """The reading half of a `ModelSaver`.

    Args:
        writer: Its next delta goes on from the checkpoint that is resumed.
    """

    def __init__(self, writer: Writer, report: Callable[[str], None]) -> None:
        self._writer, self._folder, self._report = writer, writer.folder, report
        self._verbose = writer.verbose

    def listed(self, name: str, role: str) -> list[Candidate]:
        with self._folder.reading() as view:
            return view.candidates(name, role)

    @contextmanager
    def newest(self, model: Any, name: str = "model") -> Iterator[Checkpoint | None]:
        """The lock is not held within, where workers may have to create variables together."""
        if (team := teams.of_all()).size == 1:
            processes.wait_for_all(model)  # TensorFlow's first worker may still be saving
        with bars.showing(self._verbose), ExitStack() as open_files:
            with self._reading(team, to_go_on=True) as view:
                if found := opening.newest(view, name, self._report, team):
                    open_files.callback(found.close)
                for files in (self._writer.files, self._writer.parts_of(team)):
                    files.go_on_from(view, name, found)
            yield Checkpoint(found.candidate, found.contents) if found else None

    @contextmanager
    def opened(self, candidate: Candidate, model: Any = None) -> Iterator[Checkpoint]:
        """The workers that `model` is sharded over open it together."""
        team = teams.of_shards(model)
        with bars.showing(self._verbose), ExitStack() as open_files:
            with self._reading(team) as view:
                open_files.callback((found := opening.opened(view, candidate, team)).close)
            yield Checkpoint(candidate, found.contents)

    @contextmanager
    def _reading(self, team: Team, to_go_on: bool = False) -> Iterator[View]:
        with team.together():
            team.wait()  # or one might wait for the lock while its holder waits for that one
            with self._folder.reading(to_go_on, takes_lock=team.is_first) as view:
                yield view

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
