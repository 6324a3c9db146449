"""Telling the fast path by its structure."""

from contextlib import contextmanager
from unittest import mock

from talweg.optimizers import Adam


@contextmanager
def rows_seen_by_rules():
    """The first dimensions of the weights that Adam's rule gets. A table's means the slow path."""
    seen, rule = set(), Adam.rule

    def spy(self, gradient, weight, state, step):
        seen.update(weight.shape[:1])
        return rule(self, gradient, weight, state, step)

    with mock.patch.object(Adam, "rule", spy):
        yield seen
