"""The files of a results folder. docs/runs.md describes them."""
