"""posx train, eval and sweep."""

import shlex
from collections import Counter
from json import dumps
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from posx.cli import flags
from posx.cli.output import print_json, stdout_console
from posx.errors import InputError, counted, say

if TYPE_CHECKING:
    from posx.commands.experiment import Outcome
    from posx.config.grid import Overrides

ConfigFile = Annotated[
    str,
    Option(
        "--config",
        metavar="FILE",
        help="A path, a file in ./configs, or a preset.",
        autocompletion=flags.config_names,
    ),
]
Workers = Annotated[
    int | None, Option(min=1, metavar="N", help="Runs at once. Default: by cores or GPUs.")
]
Lengths = Annotated[
    list[str] | None,
    Option("--lengths", metavar="LIST", help="Such as 512,2048, or 2k, or 4x the training length."),
]
Extend = Annotated[
    list[str] | None,
    Option(
        "--extend",
        metavar="LIST",
        help='Test-time methods or .py files, as in "yarn(factor=4),rerope". See `posx list`.',
    ),
]


def _slurm_option(text: str) -> Any:
    return Option(metavar="VALUE", help=f"With --slurm: {text}")


def train(
    config: ConfigFile,
    settings: flags.Settings = None,
    out: flags.Out = flags.DEFAULT_OUT,
    device: flags.Device = "auto",
    threads: flags.Threads = None,
    force: flags.Force = False,
    trust_code: flags.TrustCode = False,
    json: flags.Json = False,
) -> None:
    """Train one run, and score it at the training length."""
    from posx.commands import experiment
    from posx.reports.tables import headline, number

    outcome = experiment.train(
        config,
        settings,
        out=out,
        device=device,
        threads=threads,
        force=force,
        trust_code=trust_code,
        progress=True,
    )
    (row,) = outcome.rows
    if json:
        print_json({**vars(row), "run": str(outcome.path), "name": row.run})
        return
    if row.metric.learned_at is None:
        level = getattr(row, row.metric.chance_key) or 0
        scores = f"{headline(row)} ({row.baseline or 'chance'} {level:.3f})"
    else:
        scores = (
            f"exact match {number(row.exact_match or 0)}, "
            f"token accuracy {number(row.token_accuracy or 0)} (chance {row.chance:.3f})"
        )
    print(
        f"{row.label} on {row.task_label} at length {row.length}: {scores}"
        f"{experiment.verdict_on(row)}\nRun: {outcome.path}"
    )


def evaluate(
    runs: Annotated[
        list[str] | None,
        Argument(
            metavar="[RUN]...",
            help="Names or paths. Default: the last trained.",
            autocompletion=flags.run_names,
        ),
    ] = None,
    lengths: Lengths = None,
    extend: Extend = None,
    every: Annotated[bool, Option("--all", help="Score every run in the folder.")] = False,
    where: flags.Where = None,
    find_break: Annotated[
        bool,
        Option("--find-break", help="Search for the length at which the score falls below 0.9."),
    ] = False,
    settings: flags.Settings = None,
    full: flags.Full = False,
    out: flags.Out = flags.DEFAULT_OUT,
    device: flags.Device = "auto",
    workers: Workers = None,
    threads: flags.Threads = None,
    trust_code: flags.TrustCode = False,
    json: flags.Json = False,
) -> None:
    """Score trained runs at any lengths."""
    from posx.commands import experiment

    outcome = experiment.evaluate(
        runs or (),
        overrides=_overrides(settings, {"eval.lengths": lengths, "eval.extend": extend}),
        all_runs=every,
        where=where or (),
        find_break=find_break,
        out=out,
        device=device,
        workers=workers,
        threads=threads,
        trust_code=trust_code,
        progress=True,
    )
    _finish(outcome, json, full)


def sweep(
    config: ConfigFile = "sweep.yaml",
    settings: flags.Settings = None,
    lengths: Lengths = None,
    extend: Extend = None,
    out: flags.Out = flags.DEFAULT_OUT,
    device: flags.Device = "auto",
    workers: Workers = None,
    runs_per_gpu: Annotated[
        int | None, Option(min=1, max=256, metavar="N", help="Default: up to 4.")
    ] = None,
    threads: flags.Threads = None,
    stack: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help="Runs to train as one model. Default: all that fit on a GPU, and 1 on a CPU.",
        ),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only list each run's state, and estimate time and memory.")
    ] = False,
    force: flags.Force = False,
    tables_only: flags.TablesOnly = False,
    full: flags.Full = False,
    slurm: Annotated[bool, Option("--slurm", help="Submit to Slurm as a job array.")] = False,
    no_wait: Annotated[bool, Option("--no-wait", help="With --slurm: submit and return.")] = False,
    partition: Annotated[str | None, _slurm_option("the partition.")] = None,
    time: Annotated[str | None, _slurm_option("the limit of a job, such as 90m or 4h.")] = None,
    gpus: Annotated[str | None, _slurm_option("GPUs for each job.")] = None,
    account: Annotated[str | None, _slurm_option("the account.")] = None,
    array_limit: Annotated[str | None, _slurm_option("the most jobs to run at once.")] = None,
    trust_code: flags.TrustCode = False,
    json: flags.Json = False,
) -> None:
    """Train and score a grid. Running it again does only what is missing."""
    from posx.commands import experiment

    cluster = {
        "slurm.partition": partition,
        "slurm.time": time,
        "slurm.gpus": gpus,
        "slurm.account": account,
        "slurm.array_limit": array_limit,
    }
    given = [_flag_of(key) for key, value in {**cluster, "no_wait": no_wait}.items() if value]
    if given and not slurm:
        raise InputError(f"{given[0]} is for a cluster; add --slurm")
    outcome = experiment.sweep(
        config,
        _overrides(settings, {"eval.lengths": lengths, "eval.extend": extend, **cluster}),
        out=out,
        device=device,
        workers=workers,
        runs_per_gpu=runs_per_gpu,
        threads=threads,
        stack=stack,
        dry_run=dry_run,
        force=force,
        figures=not tables_only,
        slurm=slurm,
        wait=not no_wait,
        trust_code=trust_code,
        progress=True,
    )
    if outcome.instead is None:
        _finish(outcome, json, full)
        return
    _print_states(outcome.instead, json)
    if not dry_run:
        say("Later, --dry-run shows the state of these runs, and `posx report` the tables.")
    raise Exit(bool(outcome.failures))


def _flag_of(key: str) -> str:
    return f"--{key.rpartition('.')[2].replace('_', '-')}"


def _overrides(settings: list[str] | None, by_key: dict[str, Any]) -> "Overrides":
    """--set, then the flags that are short for a key, so that an error names the flag."""
    from posx.config.load import read_overrides
    from posx.config.parse import Node

    changes = read_overrides(settings)
    for key, value in by_key.items():
        if value is not None:
            text = ",".join(value) if isinstance(value, list) else value
            changes.append((key, Node(text, f"{_flag_of(key)} {text}")))
    return changes


def export(
    run: Annotated[
        str, Argument(metavar="RUN", help="A name or a path.", autocompletion=flags.run_names)
    ],
    extend: Annotated[
        str | None,
        Option(metavar="METHOD", help='Such as "yarn(factor=4)". Default: the best one scored.'),
    ] = None,
    to: Annotated[str, Option(metavar="NAME", help="transformers or vllm.")] = "transformers",
    out: flags.Out = flags.DEFAULT_OUT,
    trust_code: flags.TrustCode = False,
    json: flags.Json = False,
) -> None:
    """Print a test-time method as settings for transformers or vLLM."""
    from posx.commands.extension import export

    settings = export(run, extend, to=to, out=out, trust_code=trust_code)
    if to == "vllm" and not json:
        overrides = shlex.quote(dumps(settings["hf_overrides"]))
        print(f"--hf-overrides {overrides} --max-model-len {settings['max_model_len']}")
    else:
        print_json(settings)


def _print_states(states: list[dict[str, Any]], json: bool) -> None:
    from posx.jobs.preflight import summary

    if json:
        print_json(states)
        return
    for state in states:
        print(f"{state['state']:<10} {state['run']}  {state['detail']}".rstrip())
    counts = Counter(state["state"] for state in states)
    tally = ", ".join(f"{count} {name}" for name, count in counts.items())
    print(f"{counted(len(states), 'run')}: {tally}")
    if left := [state for state in states if state["core_seconds"]]:
        print(summary(sum(s["core_seconds"] for s in left), max(s["bytes"] for s in left)))


def _finish(outcome: "Outcome", json: bool, full: bool) -> None:
    from posx.reports.render import terminal

    breaks = outcome.instead
    if json:
        print_json([vars(row) for row in outcome.rows] if breaks is None else breaks)
    elif breaks is not None:
        terminal.show_breaks(breaks, stdout_console())
    else:
        terminal.show(outcome.document(), stdout_console(), full=full)
    for paths in outcome.written.values():
        say(f"Wrote {', '.join(str(p) for p in paths if p.suffix in ('.csv', '.md', '.html'))}")
    if outcome.failures:
        say(f"{len(outcome.failures)} failed: {', '.join(outcome.failures)}")
        raise Exit(1)
