"""The Keras classes: arguments, settings and the life of their state. Each holds a stage."""
