"""`posx check`: tests of the contracts of encodings and tasks."""

from collections.abc import Callable

from posx.config.plugins import describe_error


class Broken(Exception):
    """What is wrong, and how to mend it."""


def attempt(check: Callable[[], str | None]) -> tuple[bool, str]:
    """Whether it passed, and any remark."""
    try:
        return True, check() or ""
    except Broken as fault:
        return False, str(fault)
    except (Exception, SystemExit) as error:
        return False, describe_error(error)
