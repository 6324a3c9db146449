"""Saving one moment of a `fit` in several roles, perhaps while training goes on."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from talweg.backend import processes
from talweg.checkpoints import teams
from talweg.checkpoints.capturing import ready
from talweg.checkpoints.writer import Writer
from talweg.store.team import Team


class SavesInFit:
    """At most one write is in progress."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._in_progress: Future[None] | None = None

    def __reduce__(self) -> Any:
        return SavesInFit, (self._writer,)  # a write in progress stays the original's

    def wait(self) -> None:
        """Raises if that write has failed."""
        write, self._in_progress = self._in_progress, None
        if write is not None:
            write.result()

    def save(
        self,
        model: Any,
        step: int,
        roles: Sequence[str],
        score: float | None,
        *,
        progress: Any,
        run_state: Any,
        in_background: bool,
        best_weights_only: bool,
        team: Team,
    ) -> None:
        """`team` are the workers that are sure to call this. A failure in one is one in all."""

        def prepare() -> list[Callable[[], Any]]:
            writer, writes = self._writer, []
            prepared = partial(writer.prepare, detach=in_background, team=writers)
            wanted, rank = writers.first(lambda: writer.wanted(step, roles, score))
            if best_weights_only and "best" in wanted:
                # It goes first: after a kill between the two, the epoch is run and ranked again.
                writes.append(
                    prepared(writer.capture(model, False, progress), step, ["best"], rank)
                )
                wanted.remove("best")
            if wanted:
                whole = writer.capture(model, True, progress, run_state)
                writes.append(prepared(whole, step, wanted, rank))
            return writes

        ready(model, with_optimizer=True)
        is_sharded = bool(teams.sharded_weights(model))
        writers = team if is_sharded else Team()
        with team.together():
            self.wait()
            if not (is_sharded or processes.is_chief(model)):
                return
            if in_background:
                thread = ThreadPoolExecutor(1)  # Python waits for it at exit, also after Ctrl-C
                self._in_progress = thread.submit(_call_all, prepare())
                self._in_progress.add_done_callback(self._log_failure)
                thread.shutdown(wait=False)
            else:
                with self._writer.turn(writers):
                    _call_all(prepare())

    def _log_failure(self, write: Future[None]) -> None:
        """The program may end before anything waits for the write."""
        if error := write.exception():
            self._writer.log(f"A save in the background has failed: {error}", logging.WARNING)


def _call_all(writes: list[Callable[[], Any]]) -> None:
    for write in writes:
        write()
