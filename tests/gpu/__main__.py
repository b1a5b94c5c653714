"""`make test-gpu`: checks posx on this machine's GPU, and writes one report to send to us.

It needs nothing but posx's own dependencies, and no network.
"""

import argparse
import io
import platform
import sys
import time
import traceback
from contextlib import redirect_stdout
from pathlib import Path

import torch

import posx
from posx import devices
from posx.encodings import ENCODINGS
from tests.gpu.parts import PARTS

NAMES = [name for name in ENCODINGS if name != "mix"]


def main(words):
    parser = argparse.ArgumentParser(prog="make test-gpu ARGS=", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries the checks themselves")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--encodings", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--report", type=Path, default=Path("results/gpu-report.md"))
    arguments = parser.parse_args(words)
    try:
        device = devices.choose_device(arguments.device)
    except posx.PosxError as error:
        parser.error(str(error))

    sections = [
        f"# posx {posx.__version__} on {devices.hardware_name(device)}",
        f"torch {torch.__version__} (CUDA {torch.version.cuda}), Python "
        f"{platform.python_version()}, {platform.platform()}, {devices.usable_cores()} cores, "
        f"{devices.usable_memory(device) / 1e9:.0f} GB on {device}.",
    ]
    failed = []
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        passed, seconds, text = _attempt(PARTS[name], device, arguments.encodings)
        failed += [] if passed else [name]
        verdict = f"{name}: {'passed' if passed else 'FAILED'}, in {seconds:.0f} s"
        print(verdict, flush=True)
        sections += [f"## {verdict}", text.strip()]
        # After each part, so that a crash of the driver leaves what came before it.
        arguments.report.write_text("\n\n".join(sections) + "\n", "utf-8")
    print(f"Wrote {arguments.report}")
    return int(bool(failed))


def _attempt(part, device, encodings):
    started = time.monotonic()
    with redirect_stdout(io.StringIO()) as text, devices.pinned():
        try:
            passed = part(device, encodings)
        except Exception:
            passed = False
            print(f"```\n{traceback.format_exc()}```")
    return passed, time.monotonic() - started, text.getvalue()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
