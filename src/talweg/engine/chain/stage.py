"""One link in the path of an update: a wrapper, a set of parts, a rule, or a foreign optimizer."""

from collections.abc import Sequence
from typing import Any

from talweg.backend import Tensor, Variable
from talweg.engine.chain.context import Context, Outcome, Pairs
from talweg.engine.chain.rate import Rate
from talweg.engine.state.storage import NamedState
from talweg.engine.tables import TablePath


class Stage:
    """All that one stage may ask of the next. By default, it asks the stages beneath in turn.

    The names have underscores, because a rule's arguments become attributes of the same object.
    """

    _reads_gradients = True

    def _beneath(self) -> Sequence["Stage"]:
        return ()

    def _own_context(self, context: Context) -> Context:
        """The context as this stage, and those beneath it, see it."""
        return context

    def _build(self, variables: list[Variable], holder: Any) -> None:
        """Create the state. A stage that is no optimizer of ours adds its own to `holder`."""
        raise NotImplementedError

    def _start(self) -> None:
        """Give the state that starts from the weights its first values."""
        for stage in self._beneath():
            stage._start()

    def _receive(self, pairs: Pairs, may_repeat: bool = False) -> Pairs:
        """Give checked gradients the form that their rule works on: touched rows, or dense.

        `may_repeat` says that no stage above reads them, so a kernel may be left to sum the ids.
        """
        return self._beneath()[0]._receive(pairs, may_repeat and not self._reads_gradients)

    def _step(self, pairs: Pairs, context: Context) -> Outcome:
        """Take received gradients: none is None, and the replicas are summed."""
        raise NotImplementedError

    def _note_bad_batch(self, is_bad: Tensor) -> None:
        """Hear of a call that is skipped above, and whether its data are to blame."""
        for stage in self._beneath():
            stage._note_bad_batch(is_bad)

    def _note_scaler_skip(self, is_skipped: Tensor) -> None:
        """Hear whether the loss scaler has skipped a call that no `SkipNonFinite` counts."""
        for stage in self._beneath():
            stage._note_scaler_skip(is_skipped)

    def _update_count(self) -> Tensor:
        """`iterations` as it is now. On torch it is on the host, so branching on it is free."""
        return self._beneath()[0]._update_count()

    def _call_counter(self) -> Variable:
        """Counts micro-batches too."""
        return self._beneath()[0]._call_counter()

    def _calls_per_update(self) -> int:
        return self._beneath()[0]._calls_per_update()

    def _accumulators(self) -> dict[int, Variable]:
        """The sums of pending micro-batches, by the `id` of their weights."""
        return {k: v for stage in self._beneath() for k, v in stage._accumulators().items()}

    def _rates(self) -> list[Rate]:
        return [rate for stage in self._beneath() for rate in stage._rates()]

    def _get_rate(self, context: Context) -> Tensor:
        return self._beneath()[0]._get_rate(self._own_context(context))

    def _set_rate(self, value: Any, context: Context) -> None:
        self._beneath()[0]._set_rate(value, self._own_context(context))

    def _get_option(self, name: str) -> Any:
        """One of the options that all of Keras's optimizers have."""
        return getattr(self, name)

    def _set_option(self, name: str, value: Any) -> None:
        setattr(self, name, value)

    def tables(self) -> list[Variable]:
        """The variables that are updated lazily; none before the optimizer is built."""
        return [table for stage in self._beneath() for table in stage.tables()]

    def _table_paths(self) -> list[TablePath]:
        return [path for stage in self._beneath() for path in stage._table_paths()]

    def _tables_moved_by_rows(self) -> list[Variable]:
        """The tables whose rows change only when a gradient has them, or after `_catch_up`."""
        return [table for stage in self._beneath() for table in stage._tables_moved_by_rows()]

    def _catch_up(self, frozen: frozenset[int] = frozenset()) -> None:
        """Bring lazily kept state up to date, because weights are about to be overwritten."""
        for stage in self._beneath():
            stage._catch_up(frozen)

    def _keeps_live_weights(self) -> bool:
        """Whether its state has values that would take the place of the weights in training."""
        return any(stage._keeps_live_weights() for stage in self._beneath())

    def _finish_fit(self, variables: list[Variable]) -> None:
        for stage in self._beneath():
            stage._finish_fit(variables)

    def named_state(self) -> NamedState:
        """State that a file holds by name, and only when there is some."""
        return {k: v for stage in self._beneath() for k, v in stage.named_state().items()}

    def load_named_state(self, state: NamedState) -> None:
        """Take what `named_state` gave, or reset what it left out."""
        for stage in self._beneath():
            stage.load_named_state(state)
