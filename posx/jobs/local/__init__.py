"""A sweep on this machine's cores and GPUs."""
