"""posx show."""

from typing import Annotated, Any

from typer import Argument, Option

from posx import limits
from posx.cli import flags
from posx.cli.output import print_json, stdout_console


def show(
    subject: Annotated[
        str,
        Argument(
            metavar="ENCODING|RUN|order",
            help="A name, a .py file or a run.",
            autocompletion=flags.run_names,
        ),
    ],
    length: Annotated[
        str | None,
        Option(metavar="L", help="Default: 2x the training length, or 8x for a run."),
    ] = None,
    width: Annotated[int | None, Option(min=1, metavar="D", help="The model's width.")] = None,
    positions: Annotated[
        str | None, Option(metavar="A,B", help="Print two positions' vectors and their similarity.")
    ] = None,
    shift: Annotated[
        int | None,
        Option(
            min=0, max=limits.LENGTH, metavar="K", help="Show the matrix from p(i) to p(i + K)."
        ),
    ] = None,
    settings: flags.Settings = None,
    out: flags.Out = flags.DEFAULT_OUT,
    device: flags.Device = "auto",
    trust_code: flags.TrustCode = False,
    json: flags.Json = False,
) -> None:
    """Draw an encoding, or find out why a run fails. `posx show order` is a demonstration."""
    from posx.diagnostics import show as shown

    pair = None if positions is None else positions.replace(",", " ").split()
    found = shown.show(
        subject,
        out,
        length=length,
        width=width,
        positions=pair,
        shift=shift,
        overrides=settings,
        device=device,
        trust_code=trust_code,
    )
    if json:
        print_json(found)
        return
    printers = {"encoding": _print_encoding, "sentence": _print_order, "run": _print_run}
    next(printer for key, printer in printers.items() if key in found)(found)
    for path in found["files"]:
        print(f"Wrote {path} (and .pdf)")


def _print_encoding(found: dict[str, Any]) -> None:
    if "vectors" in found:
        for position, vector in zip(found["positions"], found["vectors"], strict=True):
            print(f"p({position}) = [{', '.join(f'{value:.3f}' for value in vector)}]")
        print(f"cosine similarity: {found['similarity']:.3f}")
    if "shift" in found:
        print(
            f"One matrix M gives M p(i) = p(i + {found['shift']}) for every i below "
            f"{found['length']}: the largest error is {found['shift_error']:.1e}."
        )
    if not found["files"]:
        print(
            f"{found['encoding']} changes nothing, so there is no picture. Try `posx show order`."
        )


def _print_order(found: dict[str, Any]) -> None:
    print(f"Sentence: {found['sentence']}\nShuffled: {found['shuffled']}\n")
    print("The largest change in any word's output from one layer of attention:")
    for title, change in found["changes"].items():
        remark = "  the same outputs, shuffled" if change < 1e-5 else ""
        print(f"  {title:<26} {change:.4f}{remark}")
    stdout_console().print(
        "\nWithout an encoding, unmasked attention sees a set. Every encoding changes that. "
        "So does the causal mask, in a different way: it changes which words a word sees, "
        "and still tells one layer nothing of their order."
    )


def _print_run(found: dict[str, Any]) -> None:
    from rich.text import Text

    from posx.diagnostics.probes import LABELS

    console, example = stdout_console(), found["example"]
    print(f"{found['run']}: trained at {found['train_length']}, examined at {found['length']}\n")
    print(f"{found['metric'].replace('_', ' ').capitalize()}, with one change at a time:")
    for name, accuracy in found["probes"].items():
        why_not = found["not_applicable"].get(name)
        print(f"  {LABELS[name]:<42} {f'no test: {why_not}' if why_not else f'{accuracy:.3f}'}")
    entropy = ", ".join(f"{nats:.2f} at {length}" for length, nats in found["entropy"].items())
    console.print(f"Mean attention entropy, in nats: {entropy}")
    print(f"Largest drift with position of a head's score at distance 1: {found['drift']:.3f}\n")
    console.print(found["verdict"], style="bold")
    console.print(
        f"\nTest example {example['index']} has {example['errors']} errors in {example['scored']} "
        f"scored tokens. From position {example['tokens'][0]['position']}, "
        "with each error as [expected>got]:"
    )
    marked = [
        Text(token["got"])
        if token["got"] == token["expected"]
        else Text(f"[{token['expected']}>{token['got']}]", style="bold red")
        for token in example["tokens"]
    ]
    console.print(Text(" ").join(marked), end="\n\n")
