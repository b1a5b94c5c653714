"""Rows of format 1, which held a variant only as the text that tables print."""

import json
import re
from typing import Any

from posx.config.requests import PLAIN, Variant


def parse_variant(text: str, trained_task: dict[str, Any]) -> Variant:
    """The inverse of `str(Variant)` as release 0.1.0 wrote it. Raises ValueError.

    The task's own options tell a flag such as `end_token` from an extension such as `yarn`, and a
    comma between options from one inside a value.
    """
    if text == "plain":
        return PLAIN
    keys = [key for key in [*trained_task, "eval.seed"] if key != "name"]
    parts = re.split(f", (?=(?:{'|'.join(map(re.escape, keys))})(?:=|, |$))", text)
    extend, options, seed = None, {}, 0
    for place, part in enumerate(parts):
        key, equals, value = part.partition("=")
        if key == "eval.seed":
            seed = int(value)
        elif key in keys:
            options[key] = _value(value, trained_task[key]) if equals else True
        elif place == 0 and not equals:
            extend = part
        else:
            raise ValueError(f"the variant names {key}, which is no option of the task")
    return Variant(extend, options, seed)


def _value(text: str, trained: Any) -> Any:
    if isinstance(trained, str):
        return text
    try:
        return json.loads(text)
    except ValueError:
        return text
