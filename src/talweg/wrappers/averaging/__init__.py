"""The wrappers that average weights."""
