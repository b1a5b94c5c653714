"""Batches, the optimiser, the trainer and scoring. Nothing here touches a file or a signal."""
