"""Running many jobs: on local workers (pool, worker, slots), or on a cluster (slurm)."""
