"""For the Makefile: install a build of torch that this machine's driver and GPUs can use.

    install_torch.py PYTHON STAMP TORCH INDEX

STAMP records what was installed, and is rewritten only when that changes. Needs only the standard
library, since it runs before anything is installed.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

PYPI = ""
INDEXES = "https://download.pytorch.org/whl"


class Gpu(NamedTuple):
    name: str
    uuid: str
    driver: int
    capability: float  # 0 if the driver is too old to say


def query(fields: str) -> list[list[str]]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        reply = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.split(", ") for line in reply.stdout.splitlines() if ", " in line]


def find_gpus() -> list[Gpu]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return []
    rows = query("name,uuid,driver_version,compute_cap")
    rows = rows or [[*row, "0"] for row in query("name,uuid,driver_version")]
    gpus = [
        Gpu(name, uuid, int(driver.split(".")[0]), float(capability))
        for name, uuid, driver, capability in rows
        if re.fullmatch(r"\d[\d.]* \d+(\.\d+)?", f"{driver} {capability}")  # not "[N/A]"
    ]
    # Only UUIDs pick GPUs here, because CUDA and nvidia-smi can number them differently.
    wanted = tuple(word for word in (visible or "").split(",") if word.startswith("GPU-"))
    return [gpu for gpu in gpus if gpu.uuid.startswith(wanted)] or gpus


def choose_index(gpus: list[Gpu]) -> str:
    """From the support matrix in PyTorch's RELEASE.md, and NVIDIA's table of oldest drivers.

    PyPI (CUDA 13.0): driver 580, and compute capability 7.5 or more.
    cu126:            driver 525, and compute capability 5.0 to 9.0.
    """
    driver = gpus[0].driver
    oldest, newest = (pick(gpus, key=lambda gpu: gpu.capability) for pick in (min, max))
    if driver >= 580 and oldest.capability >= 7.5:
        return PYPI
    if driver >= 525 and oldest.capability >= 5 and newest.capability < 10:
        return f"{INDEXES}/cu126"

    if driver < 525:
        problem = f"torch needs NVIDIA driver 525 or later, not {driver}. Update it, or use the CPU"
        fix = f"TORCH_INDEX={INDEXES}/cpu"
    elif newest.capability < 5:
        problem = f"torch no longer supports the {newest.name}. To use the CPU"
        fix = f"TORCH_INDEX={INDEXES}/cpu"
    elif oldest.capability < 7.5:
        problem = f"no build of torch suits both the {oldest.name} and the {newest.name}. Use one"
        alike = [gpu.uuid for gpu in gpus if gpu.capability == newest.capability]
        fix = f"CUDA_VISIBLE_DEVICES={','.join(alike)}"
    else:
        problem = (
            f"on the {newest.name}, this torch needs NVIDIA driver 580 or later, not {driver}. "
            "Update it, or use an earlier torch"
        )
        fix = f"TORCH=torch==2.11.0 TORCH_INDEX={INDEXES}/cu128"
    sys.exit(f"posx: {problem}:\n\n    export {fix} && make install\n")


def pip(python: str, *arguments: str) -> None:
    command = [python, "-m", "pip", *arguments]
    print(shlex.join(command), flush=True)
    if subprocess.run(command).returncode:
        sys.exit(f"posx: torch is not installed. This must succeed:\n\n    {shlex.join(command)}\n")


def remove_torch(python: str) -> None:
    """To pip, any build of a version is as good as another, and their CUDA libraries collide."""
    listing = [python, "-m", "pip", "list", "--format=json"]
    installed = json.loads(subprocess.run(listing, capture_output=True, check=True).stdout)
    names = [package["name"] for package in installed]
    if parts := [name for name in names if re.fullmatch(r"torch|triton|(nvidia|cuda)[-_].*", name)]:
        pip(python, "uninstall", "--quiet", "--yes", *parts)


def main(python: str, stamp: Path, torch: str, index: str) -> None:
    before = json.loads(stamp.read_text()) if stamp.exists() else {}
    names_a_build = re.search(r"[+/]|\.whl$", torch)  # torch==2.13.0+cpu, a URL or a file
    if not index and not names_a_build:
        if gpus := find_gpus():
            index = choose_index(gpus)
        elif before.get("torch") == torch:
            return  # a login node must not undo the choice that was made for the GPU nodes
    wanted = {"torch": torch, "index": index}
    if wanted == before:
        return
    stamp.unlink(missing_ok=True)
    if index != before.get("index", PYPI):
        remove_torch(python)
    pip(python, "install", "--quiet", torch, *(["--index-url", index] if index else []))
    stamp.write_text(json.dumps(wanted))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
