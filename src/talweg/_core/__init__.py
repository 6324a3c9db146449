"""What every other package borrows: checks, serialization, warnings, and Keras's insides."""
