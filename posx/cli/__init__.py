"""The command line: arguments and printing. Commands import the rest of posx only when they run."""

import os
import signal
import sys
import traceback
from types import FrameType


def run(arguments: list[str]) -> int:
    """One command, to its exit code."""
    from posx.cli import app

    return app.run(arguments)


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    # torch's threads spin while they wait, which is several times slower when a core is shared.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from posx.cli.output import guarded_streams

    with guarded_streams() as failures:
        try:
            code = run(sys.argv[1:])
        except KeyboardInterrupt:
            code = 130
    sys.exit(code or len(failures))


def _interrupt(_number: int, frame: FrameType | None) -> None:
    """An exception in the middle of an import can surface as any error, or abort torch."""
    if any("importlib._bootstrap" in f.f_code.co_filename for f, _ in traceback.walk_stack(frame)):
        os._exit(130)
    raise KeyboardInterrupt
