"""What an algorithm defines. `RuleOptimizer` runs it."""

from typing import ClassVar, Literal, NamedTuple

from talweg.backend import Tensor, Variable
from talweg.engine.chain import clipping
from talweg.engine.gradients import Gradient
from talweg.engine.step import State, Step, Traits


class Slot(NamedTuple):
    """The description of one piece of a variable's state.

    A rule returns these from `slots_of`, if its state does not simply have the shape of the
    variable.

    Args:
        initial: The number that every entry starts at, or "identity" for an identity matrix.
        shape: The shape of the state. None stands for that of the variable.
        exact: Whether it keeps its precision under `state_dtype`. State that holds weights must.

    Example:
        >>> class WithRowState(talweg.engine.RuleOptimizer):
        ...     def slots_of(self, variable, traits):
        ...         return {"scale": talweg.engine.Slot(0.5, shape=(variable.shape[0], 1))}
        >>> optimizer = WithRowState(0.1)
        >>> optimizer.build([keras.Variable(np.ones((2, 3), "float32"))])
        >>> [v.numpy().tolist() for v in optimizer.variables if v.shape == (2, 1)]
        [[[0.5], [0.5]]]
    """

    initial: float | Literal["identity"] = 0.0
    shape: tuple[int, ...] | None = None
    exact: bool = False


class Rule:
    """The methods that an algorithm may define. Most need only `slots` and `rule`.

    Do not subclass this class itself, but `RuleOptimizer`, which inherits from it.
    """

    whole_tensor_need: ClassVar[str | None] = None
    """What the rule needs of a whole tensor; None promises that it is element-wise."""

    interleaved_slots: ClassVar[tuple[str, ...]] = ()
    """Slots stored variable by variable, not slot by slot, to match the files of a Keras class."""

    exact_slots: ClassVar[tuple[str, ...]] = ()
    """Those of `slots` that `state_dtype` leaves alone."""

    def slots(self) -> dict[str, float]:
        """The name and initial value of each piece of state that is shaped like a weight."""
        return {}

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        """Compute one variable's update, without any side effect.

        Args:
            gradient: The gradient after clipping. For a lazy table, this and the next two arguments
                may hold only the touched rows.
            weight: The weight after weight decay.
            state: The value of each slot, by its name.
            step: The `Step` of this update.

        Returns:
            The new weight, and a dict with the new value of every slot.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `rule`.")

    def idle(self, state: State, steps: Tensor, step: Step) -> tuple[Tensor | None, State] | None:
        """Say what updates with a zero gradient would do to some rows, for `catch_up`.

        Leave out the weight decay, which the engine catches up for every rule.

        Args:
            state: The value of each slot before those updates.
            steps: For each row the number of updates, as a float that broadcasts against the row.
                For 0, nothing may change.
            step: The `Step` of the current update, whose numbers stand for those of the others.

        Returns:
            What the updates would add to the weight in all, or None if it would not move; and a
            dict with the slots that they would change. By default, None in place of both.
        """
        return None

    def scalars(self) -> dict[str, float]:
        """The name and initial value of each number that all variables share across steps."""
        return {}

    def prepare(self, scalars: State, step: Step) -> State:
        """Compute the numbers that all variables share in one update.

        Args:
            scalars: The stored value of each number that `scalars` declares, and the sums from
                `survey`.
            step: The `Step` of this update.

        Returns:
            A dict of scalars, which the rule finds in `step.shared`. It must hold the next value of
            each number that `scalars` declares.
        """
        return scalars

    def survey(self, gradient: Tensor, state: State, step: Step) -> State:
        """Return numbers for one variable, whose sums over all variables `prepare` gets.

        Args:
            gradient: The variable's gradient after clipping.
            state: The value of each of its slots before this update.
            step: The `Step` of this update. Its `shared` holds the stored `scalars`.
        """
        return {}

    def traits(self, variable: Variable) -> Traits:
        """Return plain facts about a variable, which the rule finds in `step.traits`.

        They are fixed when the optimizer is built. The engine itself reads two of them. If "decays"
        is false, the variable takes no weight decay. "element_wise" must be false if the rule needs
        the variable's shape.

        Args:
            variable: One of the variables that the optimizer is built with.
        """
        return {}

    def _algorithm_of(self, traits: Traits) -> tuple[str, float]:
        """For `groups.summary`: what trains such a variable, and at which multiple of the rate."""
        return type(self).__name__, 1.0

    def slots_of(self, variable: Variable, traits: Traits) -> dict[str, Slot]:
        """Return a `Slot` for each name. It replaces `slots` if the state depends on the variable.

        Args:
            variable: The variable whose state is about to be created.
            traits: What `traits` returned for it.
        """
        return {
            name: Slot(initial, exact=name in self.exact_slots)
            for name, initial in self.slots().items()
        }

    def clipped(self, gradients: list[Gradient]) -> list[Gradient]:
        return clipping.clipped(gradients, clipping.Limits.of(self))

    def step_rate(self, rate: Tensor, updates: Tensor) -> Tensor:
        """Return the rate of an update, for an algorithm that has a schedule of its own.

        Args:
            rate: The current value of `learning_rate`.
            updates: The number of updates before this one, as a float.
        """
        return rate

    def decay_share(self, weight_decay: Tensor, step: Step) -> Tensor | None:
        """Return the share of each weight that is taken off before the rule.

        By default it is `weight_decay * step.learning_rate`. Return None if the rule decays the
        weight itself, with `step.with_decay` or `step.shared["weight_decay"]`.

        Args:
            weight_decay: The current value of that option.
            step: The `Step` of this update.
        """
        return weight_decay * step.learning_rate
