"""The files of a results folder, which docs/runs.md describes, and the data that runs read."""
