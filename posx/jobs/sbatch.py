"""What a Slurm job asks for, and asking for it."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from posx.config.sections import SlurmSettings, minutes_in
from posx.errors import InputError
from posx.jobs.slots import RUNS_PER_GPU, Resources

_WARNING_SECONDS = 30  # before the time limit; saving takes far less
_MAX_TIMEOUTS = 20
_REFUSED = "Slurm refused the job; check the slurm settings."

# An SBATCH_ variable beats a job's script. These would undo what posx relies on.
_HARMFUL = "ARRAY_INX CPUS_PER_GPU ERROR JOB_NAME NO_REQUEUE OPEN_MODE OUTPUT SIGNAL WAIT".split()
# Those that would beat or contradict an option, where that is not just the option's own name.
_MEMORY = ["MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"]
_RIVALS = {
    "time": ["TIMELIMIT"],
    "gpus": ["GRES", "GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK"],
    "switches": ["REQ_SWITCH", "WAIT4SWITCH"],
    **dict.fromkeys(["memory", "mem-per-cpu", "mem-per-gpu"], _MEMORY),
}


def cpus_for(settings: SlurmSettings, resources: Resources) -> int:
    for_gpus = settings.gpu_count * (resources.runs_per_gpu or RUNS_PER_GPU)
    return settings.cpus or max(resources.threads or 1, for_gpus)


def check_available() -> None:
    import_submitit()
    if not shutil.which("sbatch"):
        raise InputError("--slurm: sbatch is not on the PATH; run this on a cluster's login node")


def check_accepted(settings: SlurmSettings, resources: Resources) -> None:
    """Ask Slurm whether it would take a job of this size. Queues nothing."""
    options = _options(settings, cpus_for(settings, resources))
    flags = [
        f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()
    ]
    command = ["sbatch", "--test-only", *flags, "--wrap=true"]
    with _environment(settings):
        reply = subprocess.run(command, capture_output=True, text=True)
    if reply.returncode:
        raise InputError(f"{_REFUSED} {reply.stderr.strip()}")


def submit_array(
    parts: Sequence[Callable[[], None]], name: str, logs: Path, settings: SlurmSettings, cpus: int
) -> list[str]:
    """Returns the Slurm job of each part."""
    submitit = import_submitit()
    # submitit quotes as for a shell, but in a script sbatch drops a backslash even inside quotes.
    options = {
        option: value if value is True else str(value).replace("\\", "\\\\")
        for option, value in _options(settings, cpus).items()
        if option != "time"
    }
    executor = submitit.SlurmExecutor(logs, max_num_timeout=_MAX_TIMEOUTS)
    executor.update_parameters(
        job_name=name,
        time=minutes_in(settings.time),  # by name, so that submitit can tell a timeout
        array_parallelism=settings.array_limit,
        signal_delay_s=_WARNING_SECONDS,
        stderr_to_stdout=True,
        wckey=None,
        additional_parameters={**options, "requeue": True},
        srun_args=[f"--cpus-per-task={cpus}"],  # some versions of srun don't inherit it
    )
    try:
        with _environment(settings):
            return [job.job_id for job in executor.submit_array(parts)]
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"{_REFUSED} {error}") from error


def import_submitit() -> Any:
    try:
        import submitit
    except ImportError:
        raise InputError("--slurm needs submitit; run `pip install submitit`") from None
    return submitit


def _options(settings: SlurmSettings, cpus: int) -> dict[str, Any]:
    """By sbatch's long names. True stands for an option that takes no value."""
    gres = [settings.gpu_count and f"gpu:{settings.gpus}", settings.sbatch.get("gres")]
    options = {
        **settings.sbatch,
        "partition": settings.partition,
        "account": settings.account,
        "time": minutes_in(settings.time),
        "gres": ",".join(str(part) for part in gres if part),
        "cpus-per-task": cpus,
        "mem": settings.memory,
    }
    return {name: value for name, value in options.items() if value}


@contextmanager
def _environment(settings: SlurmSettings) -> Iterator[None]:
    """Without the variables that would beat the user's settings. The others stay, as defaults."""
    chosen = [key for key in settings.model_fields_set if getattr(settings, key) is not None]
    hidden = list(_HARMFUL)
    for option in [*chosen, *settings.sbatch]:
        hidden += _RIVALS.get(option, [option.upper().replace("-", "_")])
    kept = {k: v for k, v in os.environ.items() if k == "SLURM_CONF" or k.startswith("SBATCH_")}
    with ExitStack() as restore:
        if "SLURM_JOB_ID" in os.environ:  # this allocation's variables would confuse the new jobs
            restore.enter_context(import_submitit().helpers.clean_env())
            os.environ.update(kept)
        restore.callback(os.environ.update, kept)
        for name in hidden:
            os.environ.pop(f"SBATCH_{name}", None)
        yield
