"""Doing what a study still lacks: in this process, on local workers, or on Slurm."""
