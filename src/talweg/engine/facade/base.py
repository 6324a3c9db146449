"""What all of talweg's optimizers share: taking gradients in, and saving state."""

import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.watching import announce_load, own_writes
from talweg._core.keywords import SuggestsKeywords
from talweg._core.notices import Notices
from talweg._core.variables import layout_like, path_of, widest_dtype, working_dtype
from talweg.backend import Tensor, Variable, native
from talweg.engine.chain.context import Context, Pairs
from talweg.engine.facade.released_hooks import ReleasedHooks, own_stage, waiting_context
from talweg.engine.facade.settings import is_same, setting_names
from talweg.engine.gradients import Rows, checked
from talweg.engine.options import LearningRate
from talweg.engine.state import rounding
from talweg.engine.state.storage import Storage
from talweg.engine.tables import TablePath, with_slow_paths


class RowAwareOptimizer(ReleasedHooks, SuggestsKeywords, keras.optimizers.Optimizer):
    """A Keras optimizer that accepts row-sparse gradients, and is a `Stage`.

    A subclass creates its state in `build_state` and takes its step in `_step`.
    """

    _may_have_scaler = False

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._notices = Notices()
        self._storage = Storage(self, self._notices)
        self._settings = native.compiled_settings()
        self._started = False
        native.start_counter(keras_private.call_counter(self))

    @property
    def learning_rate(self) -> Tensor:
        return self._get_rate(waiting_context(self))

    @learning_rate.setter
    def learning_rate(self, value: LearningRate) -> None:
        self.set_learning_rate(value)

    def set_learning_rate(self, value: LearningRate) -> None:
        """Set the learning rate, as an assignment to `learning_rate` does.

        Args:
            value: A number, a schedule, or a function without arguments. If the optimizer has a
                schedule, a number scales that schedule so that it gives this rate now.
        """
        self._set_rate(value, waiting_context(self))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loss_scale_factor" and value is None and "_started" in vars(self):
            self._may_have_scaler = True  # this is all that Keras's scaler tells what it wraps
        is_change = name in vars(self) and name in setting_names(type(self))
        if not is_change or "_started" not in vars(self):
            super().__setattr__(name, value)
            return
        old, value = vars(self)[name], value.item() if isinstance(value, np.generic) else value
        if not is_same(old, value):
            self._change_setting(name, old, value)

    def _change_setting(self, name: str, old: Any, value: Any) -> None:
        """The next step has the new value; or else this raises, and the old one stays."""
        if self.built:
            self._catch_up()  # for the steps that had the old value
        super().__setattr__(name, value)
        try:
            self._accept_setting(name, old)
        except ValueError:
            super().__setattr__(name, old)
            raise
        self._settings.change(name, getattr(self, name))

    def _accept_setting(self, name: str, old: Any) -> None:
        """Raise a `ValueError` if the setting's new value is bad, or does not fit the state."""

    def _refuse_after_build(self, name: str) -> None:
        if self.built:
            raise ValueError(
                f"`{name}` decides which state {type(self).__name__} keeps, and that is built. "
                f"Create a new optimizer instead. Received: {name}={getattr(self, name)!r}"
            )

    def build(self, variables: Iterable[Variable]) -> None:
        if self.built:
            return
        variables = list(variables)
        with native.eagerly(), own_writes():
            self._storage.before_build = self.stored_variables()
            super().build(variables)
            self._widest_dtype = widest_dtype(variables)
            self.build_state(variables)
        self._start()

    def _build(self, variables: list[Variable], holder: Any) -> None:
        if holder is not None:
            self.__dict__["_holders_variables"] = holder._all_variables
        self.build(variables)

    def _all_variables(self) -> list[Variable]:
        """Those that it is built with, and those of the other parts of the same partition."""
        of_holder = self.__dict__.get("_holders_variables")
        return list(of_holder() if of_holder else keras_private.built_variables(self))

    def build_state(self, variables: list[Variable]) -> None:
        raise NotImplementedError

    def _start(self) -> None:
        # A weight created while TensorFlow traces a step gets its value only for the second trace.
        if self._started:
            return
        with native.eagerly():
            if all(map(native.has_value, keras_private.built_variables(self))):
                with own_writes():
                    self.start_state()
                self._started = True
                self._storage.finish_loading()

    def start_state(self) -> None:
        """Set the state that starts from the weights."""
        super()._start()

    def add_variable_from_reference(
        self, reference_variable: Variable, name: str | None = None, initializer: Any = "zeros"
    ) -> Variable:
        if name == "gradient_accumulator":  # Keras would sum in half precision
            return self.add_slot(reference_variable, name)
        return super().add_variable_from_reference(reference_variable, name, initializer)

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
        dtype = native.integer_rows_dtype("int", stand_in="float64")
        return self._add_integers(dtype, table, name, 0.0, table.shape[:1])

    def _add_integers(self, dtype: str, *slot_arguments: Any) -> Variable:
        """Their dtype may be a float's; see `Backend.integer_rows_dtype`."""
        if "int" in dtype:
            return self.add_slot(*slot_arguments, dtype=dtype)  # type: ignore[misc]
        # A checkpoint that waits for the variable fills it as soon as it is tracked.
        with keras_private.preparing_variables(self, native.mark_as_integers) as optimizer:
            return optimizer.add_slot(*slot_arguments, dtype=dtype)

    def _run_if(self, condition: Tensor, action: Callable[[], Any], context: Context) -> None:
        """Run an action that may write to the weights and to this optimizer's state."""
        weights = [v for v in keras_private.built_variables(self) if id(v) not in context.frozen]
        if condition is True:
            action()
        else:
            native.run_if(condition, action, [*weights, *self.variables])

    def table_paths(self) -> list[TablePath]:
        """For each of `tables()`, which path its latest update took, and why no quicker one.

        Example:
            >>> model = keras.Sequential([keras.layers.Embedding(1000, 4)])
            >>> model.compile(talweg.optimizers.LazyAdam(jit_compile=False), "mse")
            >>> history = model.fit(np.array([3, 1, 4]), np.ones((3, 4)), verbose=0)
            >>> [(each.path, each.reason) for each in model.optimizer.table_paths()]
            [('rows', 'the optimizer has `jit_compile=False`')]
        """
        return self._table_paths()

    def _table_paths(self) -> list[TablePath]:
        return with_slow_paths(super()._table_paths(), self._notices)

    def scale_loss(self, loss: Tensor) -> Tensor:
        native.expect_rows(self.tables(), loss)
        return super().scale_loss(loss)

    @native.as_update
    def apply(
        self, grads: Sequence[Any], trainable_variables: Iterable[Variable] | None = None
    ) -> None:
        """Update variables from their gradients. The first call builds the optimizer.

        Args:
            grads: A list with one gradient for each variable. Each is a dense tensor, a
                `talweg.Rows`, or a sparse tensor of the back end.
            trainable_variables: The variables, in the same order. None stands for all that the
                optimizer was built with.
        """
        if isinstance(grads, Rows):
            raise ValueError("`grads` must be a list with one gradient a variable: `[Rows(...)]`.")
        if len(grads) == 0:
            return
        variables = self._variables_for(grads, trainable_variables)
        pairs = _without_missing(list(zip(grads, variables, strict=True)))
        present = [variable for _, variable in pairs]
        stage, context = own_stage(self, is_entered=True), self._context_for(present)

        def step(sums: list[Any]) -> None:
            with own_writes():
                received = stage._receive(list(zip(sums, present, strict=True)), may_repeat=True)
                stage._step(received, context)

        with native.constants_in(self._widest_dtype):
            native.across_replicas(step, checked(pairs))

    def _context_for(self, present: list[Variable]) -> Context:
        """A weight is frozen if it has no gradient and is not trainable."""
        context, known = waiting_context(self), keras_private.built_variables(self)
        frozen = context.frozen
        if len(present) < len(known):
            frozen |= {id(v) for v in known if not v.trainable} - set(map(id, present))
        return replace(context, frozen=frozen, outermost=context.outermost or self)

    def stateless_apply(
        self, optimizer_variables: Sequence[Tensor], grads: Any, trainable_variables: Any
    ) -> Any:
        """As in Keras; but the weights that are frozen since the build may be left out."""
        known = keras_private.built_variables(self)
        trainable = [variable for variable in known if variable.trainable]
        if len(trainable_variables) == len(known) or len(trainable_variables) != len(trainable):
            # Not `super()`, which for the loss scaler is Keras's own, dense, step.
            return keras.optimizers.Optimizer.stateless_apply(
                self, optimizer_variables, grads, trainable_variables
            )
        state = self.variables
        values = [*trainable_variables, *optimizer_variables]
        with keras.StatelessScope(list(zip([*trainable, *state], values, strict=True))) as scope:
            self.apply(grads, trainable)
        return tuple([scope.get_current_value(v) for v in each] for each in (trainable, state))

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
        self._start()
        return self._own_variables(variables)

    def _own_variables(self, variables: list[Variable]) -> list[Variable]:
        """The objects that the optimizer was built with, in place of a replica's copies."""
        known = keras_private.built_variables(self)
        if len(variables) == len(known) and all(map(operator.is_, variables, known)):
            return known
        places = [self._position(variable) for variable in variables]
        if len(set(places)) < len(places):
            twice = next(known[place] for place in places if places.count(place) > 1)
            raise ValueError(f"{twice!r} has two gradients in one call; sum them first.")
        return [known[place] for place in places]

    def _position(self, variable: Variable) -> int:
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

    def _finish_fit(self, variables: list[Variable]) -> None:
        self.finalize_variable_values(variables)

    def end_fit(self, variables: list[Variable]) -> None:
        super()._finish_fit(variables)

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

    def save_own_variables(self, store: Any) -> None:
        self._storage.save(store)

    def load_own_variables(self, store: Any) -> None:
        """Load state. Where Keras would drop it for want of a build, it waits for the build."""
        announce_load(self.variables, has_weights=not isinstance(store, dict))
        self._storage.load(store)

    def __reduce__(self) -> Any:
        with self._storage.saving_apart():
            return super().__reduce__()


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
