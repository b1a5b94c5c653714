"""From stored scores to tables and figures. Nothing in this package imports torch.

Rows (rows.py) are read from folders and CSV files (sources.py) and gathered into runs (runs.py).
Some runs are chosen (selection.py), labelled (labels.py) and averaged over seeds (series.py).
document.py puts the tables together, render/ and plots/ give each format, and build.py takes a
report through all of these.
"""
