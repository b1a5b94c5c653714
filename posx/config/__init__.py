"""From the bytes of a file to a checked `Config` and its name. load.py joins the steps."""
