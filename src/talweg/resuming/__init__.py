"""What `KeepCheckpoints.fit` needs to go on at the very batch: data, and callbacks' state."""
