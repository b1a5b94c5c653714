"""From stored scores to tables and figures. Nothing in this package imports torch.

data/ reads and selects rows, analysis/ groups and compares them, document.py puts the tables
together, render/ and plots/ give each format, and build.py takes a report through all of these.
"""
