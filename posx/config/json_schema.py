"""The JSON Schema of a config, with which an editor completes and checks keys."""

from collections.abc import Mapping
from typing import Any

from posx.config.recipes import RECIPES
from posx.config.sections import SECTIONS, ReportSettings, SlurmSettings, TopLevel
from posx.encodings import ENCODINGS
from posx.encodings.base import Encoding
from posx.options import Options
from posx.tasks import TASKS

Schema = dict[str, Any]

_COMMON = [*Encoding.Options.model_fields, "parts"]
_PLUGIN = {"type": "string", "pattern": r"\.py$"}
_TEXT: Schema = {"type": "string"}
_LENGTH: Schema = {"type": ["integer", "string"]}


def config_schema() -> Schema:
    sections = {name: _section(kind) for name, kind in SECTIONS.items()}
    sections |= {"slurm": _section(SlurmSettings), "report": _section(ReportSettings)}
    # Keys that take one value in place of a list, or more spellings than their types say.
    sections["train"]["properties"]["init_from"] = {"type": ["string", "object", "null"]}
    sections["model"]["properties"]["pretrained"] = {"type": ["string", "object", "null"]}
    lists: list[tuple[str, str, Schema]] = [
        ("eval", "lengths", _LENGTH),
        ("eval", "extend", {"type": ["string", "object"]}),
        ("eval", "task", {"type": "object"}),
        ("report", "where", {"type": ["string", "object"]}),
        *(("report", key, _TEXT) for key in ("order", "highlight", "metrics")),
    ]
    for section, key, item in lists:
        sections[section]["properties"][key] = _one_or_many(item)
    sections["slurm"]["properties"] |= {
        "time": _LENGTH,
        "gpus": _LENGTH,
        "sbatch": {"type": "object"},
    }
    parts = {kind: _reference(kind) for kind in ("encoding", "task")}
    top = {**_section(TopLevel)["properties"], "recipe": {"enum": list(RECIPES)}, **parts}
    axes = {key: _one_or_many(value) for key, value in top.items()}
    axes |= {f"{name}.{key}": {} for name in SECTIONS for key in sections[name]["properties"]}
    grid = {"type": "object", "properties": axes}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A posx config",
        "type": "object",
        "properties": {**top, **sections, "grid": _one_or_many(_reference("grid"))},
        "patternProperties": {"^x-": {}},
        "additionalProperties": False,
        "definitions": {
            "encoding": _component(ENCODINGS, "rope"),
            "task": _component(TASKS, "copy"),
            "grid": grid,
            **_section(Encoding.Options)["properties"],
            "parts": {"type": "array", "items": _reference("encoding")},
            "layers": _one_or_many({"type": "integer"}),
            "entmax": {"enum": [1.5, True, False, None]},
        },
    }


def _section(kind: type[Options]) -> Schema:
    """Every key is optional, since the recipe supplies what a file leaves out."""
    properties = kind.model_json_schema()["properties"]
    for own in properties.values():
        own.pop("title", None)
        first, *others = own.get("anyOf", [{}])
        if others == [{"type": "null"}] and "type" in first:
            own |= {**own.pop("anyOf")[0], "type": [first["type"], "null"]}
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


def _component(classes: Mapping[str, Any], default: str) -> Schema:
    forms: list[Schema] = [{"enum": list(classes)}, _PLUGIN]
    forms.append({"type": "object", "properties": {"name": _PLUGIN}, "required": ["name"]})
    for name, cls in classes.items():
        options = _section(cls.Options)["properties"]
        options |= {key: _reference(key) for key in _COMMON if key in options}
        form = {"type": "object", "properties": {"name": {"const": name}, **options}}
        required = {} if name == default else {"required": ["name"]}
        forms.append({**form, **required, "additionalProperties": False})
    return {"anyOf": forms}


def _reference(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _one_or_many(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item}, {"type": "null"}]}
