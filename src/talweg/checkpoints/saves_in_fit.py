"""Saving one moment of a `fit` in several roles, perhaps while training goes on."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from talweg.backend import native
from talweg.checkpoints import bars
from talweg.checkpoints.capturing import ready_to_save
from talweg.checkpoints.writer import Writer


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
    ) -> None:
        def prepare() -> list[Callable[[], Any]]:
            writer, writes = self._writer, []
            wanted, rank = writer.wanted(step, roles, score)
            if best_weights_only and "best" in wanted:
                # It goes first: after a kill between the two, the epoch is run and ranked again.
                weights = writer.capture(model, False, progress)
                writes.append(writer.prepare(weights, step, ["best"], rank, detach=in_background))
                wanted.remove("best")
            if wanted:
                whole = writer.capture(model, True, progress, run_state)
                writes.append(writer.prepare(whole, step, wanted, rank, detach=in_background))
            return writes

        self.wait()
        ready_to_save(model, with_optimizer=True)
        if not native.is_chief(model):
            return
        if in_background:
            thread = ThreadPoolExecutor(1)  # Python waits for it at exit, also after Ctrl-C
            self._in_progress = thread.submit(_call_all, prepare())
            self._in_progress.add_done_callback(self._log_failure)
            thread.shutdown(wait=False)
        else:
            with bars.showing(self._writer.verbose), self._writer.folder.writing():
                _call_all(prepare())

    def _log_failure(self, write: Future[None]) -> None:
        """The program may end before anything waits for the write."""
        if error := write.exception():
            self._writer.log(f"A save in the background has failed: {error}", logging.WARNING)


def _call_all(writes: list[Callable[[], Any]]) -> None:
    for write in writes:
        write()
