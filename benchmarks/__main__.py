"""`make bench`: posx beside x-transformers. Prints Markdown. Run it on an idle machine."""

import argparse
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    commands,
    layer,
    peer,
    pointer,
    pretrained,
    recurrence,
    scoring,
    solving,
    stacks,
    steps,
    structure,
    sweeps,
)
from posx import devices

PARTS = "sweep demo step profile stacks scoring memory predict decode layer commands solve".split()
PARTS += ["structure", "recurrence", "pointer", "pretrained"]  # the last downloads a model

parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--device", default="auto")
parser.add_argument(
    "--cells",
    nargs="+",
    default=solving.CELLS,
    help="the ENCODING:TASK cells to time until solved",
)
parser.add_argument("--keep", metavar="DIR", help="keep the trained runs here")
parser.add_argument("--against", metavar="COMMIT", help="also time this commit's sweeps")
parser.add_argument(
    "--set", nargs="+", default=[], metavar="KEY=VALUE", help="for the sweeps, such as seed=0"
)
arguments = parser.parse_args()
device = devices.choose_device(arguments.device)
cores = min(2, devices.usable_cores())
scratch = tempfile.TemporaryDirectory()
folder = Path(arguments.keep or scratch.name).resolve()

print(
    f"{devices.hardware_name(device)}, {devices.usable_cores()} cores, torch {version('torch')}, "
    f"x-transformers {version('x-transformers')}. Times are medians, with quartiles."
)
for preset in ("sweep", "demo"):
    if preset in arguments.only:
        sweeps.run(device, f"{preset}.yaml", folder, arguments.against, arguments.set)
if "step" in arguments.only:
    # One thread is how posx trains a model of this size.
    for threads in sorted({1, cores} if device.type == "cpu" else {1}):
        steps.run(device, threads)
if "profile" in arguments.only and device.type == "cpu":
    steps.profile(device)
if "stacks" in arguments.only:
    stacks.operations(device)
    stacks.speed(device, peer.steps)
if "scoring" in arguments.only:
    scoring.against_peer(device, cores, folder / "sweep")
    scoring.against_nope(device, cores, folder / "sweep")
if "memory" in arguments.only:
    scoring.memory(device)
if "predict" in arguments.only:
    layer.predict(device)
if "decode" in arguments.only:
    layer.decode(device)
    layer.padded_batch(device)
if "layer" in arguments.only:
    layer.real_size(device)
    layer.packed_documents(device)
if "structure" in arguments.only:
    structure.run(device)
if "recurrence" in arguments.only:
    recurrence.run(device)
if "pointer" in arguments.only:
    pointer.run(device, folder / "pointer")
if "pretrained" in arguments.only:
    pretrained.speed(device, cores)
    pretrained.decoding(device, cores)
    pretrained.memory(device)
if "commands" in arguments.only:
    commands.run()
if "solve" in arguments.only:
    solving.run(device, arguments.cells)
