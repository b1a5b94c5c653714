"""From text to a checked `Config` and its name. It reads no run, data or model: study.py does.

load.py gives the cells of a grid, settings.py checks each value of one, and resolve.py fits those
values together.
"""
