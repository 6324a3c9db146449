"""What all of talweg's optimizers share: settings, taking gradients in, and saving state."""

import operator
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from talweg._core.keras_hooks import keras_private, patches
from talweg._core.keras_hooks.train_function import compiled_settings
from talweg._core.keras_hooks.watching import announce_load, is_own_write, note_reads, own_writes
from talweg._core.keywords import suggest_keywords, suggestion
from talweg._core.notices import Notices
from talweg._core.subclasses import has_users_code
from talweg._core.variables import layout_like, path_of, widest_dtype, working_dtype
from talweg.backend import Tensor, Variable, native
from talweg.engine.chain.accumulation import warn_of_pending
from talweg.engine.chain.context import NO_CONTEXT, Context
from talweg.engine.chain.stage import Stage, Supplies
from talweg.engine.facade import compat
from talweg.engine.facade.settings import (
    argument_name,
    is_property,
    setting_names,
    warning_of_loaded_rates,
)
from talweg.engine.gradients import Pairs, Rows, checked
from talweg.engine.options import LearningRate
from talweg.engine.state import rounding
from talweg.engine.state.storage import Storage
from talweg.engine.state.waiting import NamedState
from talweg.engine.tables import TablePath
from talweg.engine.update.plans import Snapshot, is_same


class RowAwareOptimizer(keras.optimizers.Optimizer):
    """A Keras optimizer that accepts row-sparse gradients, and holds the stage that applies them.

    A subclass creates that stage in its constructor, hands it the settings in `_configure`, and
    creates its state in `build_state`.
    """

    _stage: Stage
    _waiting: ContextVar[Context] | None = None  # see `compat`
    _read_in_updates: frozenset[str] | set[str] = frozenset()
    _may_have_scaler = False

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        suggest_keywords(cls)
        if has_users_code(cls):
            note_reads(cls)

    @classmethod
    def _suggestion_for(cls, name: str) -> str | None:
        return suggestion(cls, name)

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._notices, self._compiled = Notices(), compiled_settings()
        self._storage = Storage(self, self._notices)
        self._started = False
        self._users_attributes: frozenset[str] = frozenset()
        native.start_counter(keras_private.call_counter(self))

    def _supplies(self) -> Supplies:
        return Supplies(self._notices, self._compiled, lambda: self.variables)

    def _context(self) -> Context:
        return NO_CONTEXT if self._waiting is None else self._waiting.get()

    @property
    def learning_rate(self) -> Tensor:
        return self._stage.get_rate(self._context())

    @learning_rate.setter
    def learning_rate(self, value: LearningRate) -> None:
        self.set_learning_rate(value)

    def set_learning_rate(self, value: LearningRate) -> None:
        """Set the learning rate, as an assignment to `learning_rate` does.

        Args:
            value: A number, a schedule, or a function without arguments. If the optimizer has a
                schedule, a number scales that schedule so that it gives this rate now.
        """
        self._stage.set_rate(value, self._context())

    def __setattr__(self, name: str, value: Any) -> None:
        if "_stage" not in vars(self):
            super().__setattr__(name, value)
            return
        if name == "loss_scale_factor" and value is None:
            self.__dict__["_may_have_scaler"] = True  # all that Keras's scaler tells what it wraps
            self._configure()
        if name in vars(self) and name in setting_names(type(self)):
            self._change_setting(name, value.item() if isinstance(value, np.generic) else value)
        elif has_users_code(type(self)) and (name in self._users_attributes or not is_own_write()):
            self._change_users_attribute(name, value)
        else:
            super().__setattr__(name, value)

    def _change_setting(self, name: str, value: Any) -> None:
        """The next step has the new value; or else this raises, and the old one stays."""
        if is_same(old := vars(self)[name], value):
            return
        self._settle()
        super().__setattr__(name, value)
        try:
            self._accept_setting(name, old)
        except ValueError:
            super().__setattr__(name, old)
            raise
        finally:
            self._configure()
        self._compiled.change(argument_name(name), getattr(self, name))

    def _change_users_attribute(self, name: str, value: Any) -> None:
        """A plan may have any built in. A compiled step is outdated only if it has read this."""
        is_read = name in self._read_in_updates and not is_property(type(self), name)
        is_change = is_read and not (is_own_write() or is_same(getattr(self, name, None), value))
        if is_change:
            self._settle()
        super().__setattr__(name, value)
        self.__dict__["_users_attributes"] = self._users_attributes | {name}
        if self.built:
            self._configure()
        if is_change:
            self._compiled.change(name, value)

    def _settle(self, frozen: frozenset[int] = frozenset()) -> None:
        """Before a change, lazily kept state has to take in the steps that had the old value."""
        if self.built:
            with own_writes():
                self._stage.settle(frozen)

    def _accept_setting(self, name: str, old: Any) -> None:
        """Raise a `ValueError` if the setting's new value is bad, or does not fit the state."""

    def _configure(self) -> None:
        """Hand the stage the settings as they are now."""

    def _snapshot(self, but_for: str | None = None, **more: Any) -> Snapshot:
        names = (setting_names(type(self)) | self._users_attributes) - {but_for}
        return Snapshot({name: value for name, value in vars(self).items() if name in names} | more)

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
            self._register(variables)
            self._stage.outside = compat.attached(self, self._stage, is_entered=True)
            self._configure()
            self.build_state(variables)
            self._configure()
        patches.see_loss_of_multi_optimizer(self.tables)
        self._start()

    def _register(self, variables: list[Variable]) -> None:
        """Make these the weights that the optimizer knows."""
        super().build(variables)
        self._stage.weights, self._widest_dtype = variables, widest_dtype(variables)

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

    def tables(self) -> list[Variable]:
        """The variables that are updated lazily; none before the optimizer is built."""
        return self._stage.tables()

    def table_paths(self) -> list[TablePath]:
        """For each of `tables()`, which path its latest update took, and why no quicker one.

        Example:
            >>> model = keras.Sequential([keras.layers.Embedding(1000, 4)])
            >>> model.compile(talweg.optimizers.LazyAdam(jit_compile=False), "mse")
            >>> history = model.fit(np.array([3, 1, 4]), np.ones((3, 4)), verbose=0)
            >>> [(each.path, each.reason) for each in model.optimizer.table_paths()]
            [('rows', 'the optimizer has `jit_compile=False`')]
        """
        return self._stage.table_paths()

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
        stage, context = self._stage.outside, self._context_for(present)

        def step(sums: list[Any]) -> None:
            with own_writes("update"):
                received = stage.receive(list(zip(sums, present, strict=True)), may_repeat=True)
                stage.step(received, context)

        with native.constants_in(self._widest_dtype):
            native.across_replicas(step, checked(pairs))

    def _context_for(self, present: list[Variable]) -> Context:
        """A weight is frozen if it has no gradient and is not trainable."""
        context, known = self._context(), self._stage.weights
        frozen = context.frozen
        if len(present) < len(known):
            frozen |= {id(v) for v in known if not v.trainable} - set(map(id, present))
        all_state = context.all_state or (lambda: self.variables)
        return replace(context, frozen=frozen, all_state=all_state)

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
            is_outermost = "_holders_variables" not in vars(self)
            if is_outermost and self.built and not sys.exception():
                warn_of_pending(self._stage)

    def end_fit(self, variables: list[Variable]) -> None:
        """What `finalize_variable_values` does."""

    def _keeps_live_weights(self) -> bool:
        """Whether its state would be wrong for other weights than those that it was saved with."""
        return False

    def named_state(self) -> NamedState:
        """State that a file holds by name, and only when there is some."""
        return {}

    def load_named_state(self, state: NamedState) -> None:
        """Take what `named_state` gave, or reset what it left out."""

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
        self._storage.save(store, self._started and self._keeps_live_weights())

    def load_own_variables(self, store: Any) -> None:
        """Load state. Where Keras would drop it for want of a build, it waits for the build."""
        announce_load(self.variables, has_weights=not isinstance(store, dict))
        if list(store.keys()):  # else it is a file of weights alone
            with warning_of_loaded_rates(self._stage):
                self._storage.load(store, self._stage.rates())

    def __reduce__(self) -> Any:
        with self._storage.saving_apart():
            return super().__reduce__()

    # Release 0.1 offered these. An update calls them only if they are overridden; see `compat`.

    def apply_pairs(self, pairs: Pairs) -> None:
        self._stage.step(self._stage.receive(pairs), self._context())

    def quiet_tables(self) -> list[Variable]:
        return self._stage.quiet_tables()

    def settle(self) -> None:
        self._settle(self._context().frozen)

    def start(self) -> None:
        self._start()

    def position(self, variable: Variable) -> int:
        return self._position(variable)

    def run_if(self, condition: Tensor, action: Callable[[], None]) -> None:
        self._stage.run_if(condition, action, self._context())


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
