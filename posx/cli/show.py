"""posx show."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from posx import limits
from posx.cli import flags
from posx.cli.output import print_json, stdout_console
from posx.errors import InputError


def show(
    subject: Annotated[
        str, Argument(metavar="ENCODING|RUN|order", help="A name, a .py file or a run.")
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
    from posx.config.components import names_an_encoding
    from posx.pictures.show import show_order
    from posx.runs import Results

    Results(out).check_usable()
    if names_an_encoding(subject):
        found = _encoding(subject, length, width, positions, shift, settings, out)
        printer = _print_encoding
    elif width or positions or shift is not None or settings:
        raise InputError(
            f"--width, --positions, --shift and --set are for encodings, not {subject}"
        )
    elif subject == "order":
        found, printer = show_order(out / "show"), _print_order
    else:
        found, printer = _run(subject, length, out, device, trust_code), _print_run
    if json:
        print_json(found)
        return
    printer(found)
    for path in found["files"]:
        print(f"Wrote {path} (and .pdf)")


def _encoding(
    name: str,
    length: str | None,
    width: int | None,
    positions: str | None,
    shift: int | None,
    settings: list[str] | None,
    out: Path,
) -> dict[str, Any]:
    from posx.config.loader import load_parts
    from posx.config.tree import Node
    from posx.pictures.show import show_encoding

    parts = {"encoding": Node(name, "posx show")}
    if width:  # with the usual four heads where that leaves each an even width
        parts |= {"model": Node.of({"width": width, "heads": 1 if width % 8 else 4}, "--width")}
    config = load_parts(parts, settings)
    pair = [] if positions is None else positions.replace(",", " ").split()
    valid = [int(word) for word in pair if word.isdecimal() and len(word) < 10]
    if positions is not None and not len(pair) == len(valid) == 2:
        raise InputError(f"--positions {positions}: give two whole numbers, such as 0,1")
    tokens = _length(length or "2x", config.train.length)
    return show_encoding(config, tokens, valid, shift, out / "show")


def _run(name: str, length: str | None, out: Path, device: str, trust: bool) -> dict[str, Any]:
    from posx import devices
    from posx.building import open_run, stored_config
    from posx.config.loader import override_eval
    from posx.config.tree import Node
    from posx.encodings import ENCODINGS
    from posx.pictures.show import show_run
    from posx.runs import Results

    folder = Results(out).find(name, also=[*ENCODINGS, "order"])
    config = stored_config(folder, trust)
    usual = min(8 * config.train.length, config.build_task().max_length)
    usual = min(usual, config.encoding.options.randomized or usual)
    tokens = _length(length, config.train.length) if length else usual
    override_eval(
        config, [("eval.lengths", Node(tokens, f"--length {length}"))]
    )  # only to check it
    return show_run(open_run(folder, config, devices.choose_device(device)), tokens, out / "show")


def _length(text: str, train_length: int) -> int:
    from posx.config.lengths import parse_length
    from posx.config.tree import Node
    from posx.config.validation import located_in

    with located_in(Node(text, f"--length {text}")):
        length = parse_length(text, train_length)
    if length < 2:
        raise InputError(f"--length {text}: use 2 or more")
    return length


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

    from posx.pictures.postmortem import PROBES

    console, example = stdout_console(), found["example"]
    print(f"{found['run']}: trained at {found['train_length']}, examined at {found['length']}\n")
    print("Token accuracy, with one change at a time:")
    for name, accuracy in found["probes"].items():
        print(f"  {PROBES[name]:<42} {accuracy:.3f}")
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
