"""Creating, storing and loading the variables of an optimizer."""
