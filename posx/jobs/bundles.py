"""Slurm jobs that release 0.2.0 queued name this module in their pickles."""

from posx.jobs.slurm.bundles import Bundle as Bundle
