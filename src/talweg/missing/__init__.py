"""What `losses.IgnoreMissing` and `metrics.IgnoreMissing` share."""
