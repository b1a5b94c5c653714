"""Looking at encodings, tasks and runs: `posx check` and `posx show`."""


class CheckFailed(Exception):
    """What is wrong, and how to mend it."""
