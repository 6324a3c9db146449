"""The parts of `talweg.nan`, the masking layers and both `IgnoreMissing` classes."""
