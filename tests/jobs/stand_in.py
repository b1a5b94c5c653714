"""A worker for a pretend GPU, which starts in a moment because it trains nothing.

./box.json gives each GPU's condition, and the runs that crash or run out of memory anywhere.
"""

import fcntl
import json
import os
import signal
import sys
import time
from pathlib import Path

GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "cpu")
BOX = json.loads(Path("box.json").read_text())
CONDITION = BOX["gpus"].get(GPU, "good")
SPOILED = Path(f"spoiled-{GPU}")
OUT_OF_MEMORY = "OutOfMemoryError: CUDA out of memory"


def send(**message):
    print(json.dumps(message), flush=True)


def check():
    if CONDITION == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    if CONDITION == "hangs":
        time.sleep(60)
    if CONDITION == "full" or SPOILED.exists():
        return send(unusable=OUT_OF_MEMORY)
    if CONDITION == "exclusive":
        try:
            fcntl.flock(os.open(f"lock-{GPU}", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return send(unusable="CUDA error: CUDA-capable device(s) is/are busy or unavailable")
    send(ready=BOX["memory"])


def train(names):
    with Path("orders").open("a") as file:
        print(json.dumps([GPU, names]), file=file)
    for name in names:
        time.sleep(0.02)
        if CONDITION in ("fills up", "falls off"):
            SPOILED.touch()
        if name in BOX["crashing"] or CONDITION == "falls off":
            os.kill(os.getpid(), signal.SIGKILL)
        if name in BOX["too_large"] or CONDITION in ("fills up", "flaky"):
            send(outcome="failed", run=name, reason=OUT_OF_MEMORY)
        else:
            send(outcome="done", run=name, reason="")


if __name__ == "__main__":
    for order in map(json.loads, sys.stdin):
        if "jobs" in order:
            train(list(order["jobs"]))
        else:
            check()
