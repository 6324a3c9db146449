"""What is in a checkpoint's files. It needs NumPy and h5py, but no model and no back end."""
