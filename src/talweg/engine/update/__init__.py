"""The last stage, which runs a rule: in a row kernel, fused, or variable by variable."""
