"""`make bench`: posx beside x-transformers. Prints Markdown. Run it on an idle machine."""

import argparse
from importlib.metadata import version

from posx import devices
from tests.benchmarks import commands, scoring, solving, steps

PARTS = ["step", "profile", "scoring", "memory", "commands", "solve"]

parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--device", default="auto")
parser.add_argument(
    "--cells",
    nargs="+",
    default=["t5:copy", "alibi:copy", "t5:recall", "rope:recall", "alibi:recall"],
    help="the ENCODING:TASK cells to time until solved",
)
arguments = parser.parse_args()
device, cores = devices.choose_device(arguments.device), min(2, devices.usable_cores())

print(
    f"{devices.hardware_name(device)}, {devices.usable_cores()} cores, torch {version('torch')}, "
    f"x-transformers {version('x-transformers')}. Times are medians, with quartiles."
)
if "step" in arguments.only:
    # One thread is how posx trains a model of this size.
    for threads in sorted({1, cores} if device.type == "cpu" else {1}):
        steps.run(device, threads)
if "profile" in arguments.only and device.type == "cpu":
    steps.profile(device)
if "scoring" in arguments.only:
    scoring.against_peer(device, cores)
    scoring.against_nope(device, cores)
if "memory" in arguments.only:
    scoring.memory(device)
if "commands" in arguments.only:
    commands.run()
if "solve" in arguments.only:
    solving.run(device, 1, [cell.split(":") for cell in arguments.cells])
