"""What all of talweg's optimizers share: taking gradients in, and saving state."""

import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import keras

from talweg._core import keras_private
from talweg._core.notices import Notices
from talweg._core.variables import layout_like, path_of, widest_dtype, working_dtype
from talweg.backend import Tensor, Variable, native
from talweg.engine import rounding
from talweg.engine.gradients import Rows, checked
from talweg.engine.storage import NamedState, Storage

Pairs: TypeAlias = list[tuple[Any, Variable]]


class RowAwareOptimizer(keras.optimizers.Optimizer):
    """A Keras optimizer that accepts row-sparse gradients.

    A subclass creates its state in `build_state` and takes its step in `apply_pairs`.
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._notices = Notices()
        self._storage = Storage()
        self._started = False
        native.start_counter(keras_private.call_counter(self))

    def build_state(self, variables: list[Variable]) -> None:
        raise NotImplementedError

    def apply_pairs(self, pairs: Pairs) -> None:
        """Take (gradient, variable) pairs: none is None, and replicas are already summed."""
        raise NotImplementedError

    def tables(self) -> list[Variable]:
        """The variables that are updated lazily; none before the optimizer is built."""
        raise NotImplementedError

    def quiet_tables(self) -> list[Variable]:
        """The tables whose rows change only when a gradient has them, or after `settle`."""
        raise NotImplementedError

    def settle(self) -> None:
        """Bring lazily kept state up to date, because weights are about to be overwritten."""

    def build(self, variables: Iterable[Variable]) -> None:
        if self.built:
            return
        variables = list(variables)
        with native.eagerly():
            self._storage.before_build = self.stored_variables()
            super().build(variables)
            self._widest_dtype = widest_dtype(variables)
            self.build_state(variables)
        self.start()

    def start(self) -> None:
        """Give the state its first values, as soon as the weights have theirs.

        A weight created while TensorFlow traces a step gets its value only for the second trace.
        """
        if self._started:
            return
        with native.eagerly():
            if all(map(native.has_value, keras_private.built_variables(self))):
                self.start_state()
                self._started = True
                if waiting := self._storage.take_waiting():
                    self.load_own_variables(waiting)

    def start_state(self) -> None:
        """Set the state that starts from the weights."""

    def add_slot(
        self,
        variable: Variable,
        name: str,
        initial: float | str = 0.0,
        shape: Sequence[int] | None = None,
        dtype: str | None = None,
    ) -> Variable:
        """Add state that is by default shaped and placed like `variable`, in its working dtype."""
        initializer = initial if isinstance(initial, str) else _filled_with(initial)
        dtype = dtype or working_dtype(variable)
        if shape is None and keras.backend.standardize_dtype(variable.dtype) == dtype:
            return super().add_variable_from_reference(variable, name, initializer)
        shape = tuple(variable.shape if shape is None else shape)
        return self.add_variable(
            shape,
            initializer,
            dtype,
            name=f"{path_of(variable).replace('/', '_')}_{name}",
            layout=layout_like(variable, shape),
        )

    def add_counter(self, name: str) -> Variable:
        counter = self.add_variable((), dtype="int", name=name)
        native.start_counter(counter)
        return counter

    def _add_integer_a_row(self, table: Variable, name: str) -> Variable:
        """Its dtype may be a float's; see `Backend.add_integer_rows`."""
        return native.add_integer_rows(
            lambda dtype: self.add_slot(table, name, shape=table.shape[:1], dtype=dtype),
            "int",
            stand_in="float64",
        )

    def _update_count(self) -> Tensor:
        """`iterations` as it is now. On torch it is on the host, so branching on it is free."""
        calls = native.read_counter(keras_private.call_counter(self))
        steps = self.gradient_accumulation_steps
        return calls // steps if steps else calls

    def _count_call(self) -> None:
        calls = keras_private.call_counter(self)
        native.write_counter(calls, native.read_counter(calls) + 1)

    def run_if(self, condition: Tensor, action: Callable[[], None]) -> None:
        """Run an action that may write to the weights and to this optimizer's state."""
        native.run_if(condition, action, [*keras_private.built_variables(self), *self.variables])

    def scale_loss(self, loss: Tensor) -> Tensor:
        native.expect_rows(self.tables())
        return super().scale_loss(loss)

    @native.as_update
    def apply(
        self, grads: Sequence[Any], trainable_variables: Iterable[Variable] | None = None
    ) -> None:
        """Update variables from dense tensors, `Rows`, or the back end's sparse tensors."""
        if isinstance(grads, Rows):
            raise ValueError("`grads` must be a list with one gradient a variable: `[Rows(...)]`.")
        if len(grads) == 0:
            return
        variables = self._variables_for(grads, trainable_variables)
        pairs = _without_missing(list(zip(grads, variables, strict=True)))
        present = [variable for _, variable in pairs]
        with native.constants_in(self._widest_dtype):
            native.across_replicas(
                lambda sums: self.apply_pairs(list(zip(sums, present, strict=True))),
                checked(pairs),
            )

    def _variables_for(
        self, grads: Sequence[Any], variables: Iterable[Variable] | None
    ) -> list[Variable]:
        if variables is None and not self.built:
            raise ValueError(
                "To pass `grads` without `trainable_variables`, first call "
                "`optimizer.build(trainable_variables)`."
            )
        variables = keras_private.built_variables(self) if variables is None else list(variables)
        if len(grads) != len(variables):
            raise ValueError(
                "There must be one gradient for each variable. "
                f"Received: {len(grads)} gradients for {len(variables)} variables"
            )
        self.build(variables)
        self.start()
        known = keras_private.built_variables(self)
        if len(variables) == len(known) and all(map(operator.is_, variables, known)):
            return known
        return [known[self.position(variable)] for variable in variables]

    def position(self, variable: Variable) -> int:
        """The variable's place among those that the optimizer was built with."""
        position = keras_private.position(self, variable)
        if position is None:
            raise ValueError(
                f"Unknown variable: {path_of(variable)!r}. An optimizer updates only the variables "
                "that it was built with; create a new one for other variables."
            )
        return position

    def finalize_variable_values(self, var_list: list[Variable]) -> None:
        # Else an error in here would hide the one that ended `fit`.
        if not keras_private.is_detached(self):
            self.end_fit(var_list)

    def end_fit(self, variables: list[Variable]) -> None:
        super().finalize_variable_values(variables)

    def set_weights(self, weights: Sequence[Any]) -> None:
        shapes, expected = ([tuple(x.shape) for x in xs] for xs in (weights, self.variables))
        if shapes != expected:
            raise ValueError(
                f"The weights must have the shapes of the built optimizer's variables, {expected}. "
                f"Received: {shapes}"
            )
        for variable, value in zip(self.variables, weights, strict=True):
            variable.assign(rounding.converted(keras.ops.convert_to_numpy(value), variable.dtype))

    def stored_variables(self) -> list[Variable]:
        """The variables that a file holds by position."""
        return list(self.variables)

    def named_state(self) -> NamedState:
        """State that a file holds by name, and only when there is some."""
        return {}

    def load_named_state(self, state: NamedState) -> None:
        """Take what `named_state` gave, or reset what it left out."""

    def save_own_variables(self, store: Any) -> None:
        self._storage.save(self, store)

    def load_own_variables(self, store: Any) -> None:
        """Load state. Where Keras would drop it for want of a build, it waits for the build."""
        if problem := self._storage.load(self, store):
            self._notices.warn(problem)


def _filled_with(value: float) -> Any:
    """Keras's `Constant` would take a float64 value through float32."""
    if not value:
        return "zeros"
    return lambda shape, dtype: keras.ops.full(shape, native.tensor(value, dtype), dtype)


def _without_missing(pairs: Pairs) -> Pairs:
    missing = [path_of(variable) for gradient, variable in pairs if gradient is None]
    if not missing:
        return pairs
    if len(missing) == len(pairs):
        raise ValueError(f"No gradients provided for any variable: {missing}")
    warnings.warn(
        f"Gradients do not exist for variables {missing}, which stay as they are.", stacklevel=2
    )
    return [(gradient, variable) for gradient, variable in pairs if gradient is not None]
