"""TEMPORARY: until diagnostics/show.py imports from posx.reports.sources."""
