"""A sweep as Slurm job arrays."""
