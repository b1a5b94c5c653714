"""From the bytes of a file to a checked `Config` and its name. `study` joins the steps."""
