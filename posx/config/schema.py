"""The sections of a config, with their types and bounds. recipes.py has the defaults."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from posx import limits
from posx.config.recipes import RECIPES
from posx.options import Options


class ModelSettings(Options):
    layers: int = Field(ge=1, le=1024)
    width: int = Field(ge=1, le=65_536)
    heads: int = Field(ge=1, le=1024)
    ff_ratio: int = Field(ge=1, le=64)
    qk_norm: bool
    init_std: float | None = Field(None, gt=0)


class Parent(Options):
    """What a run keeps of the run that it starts from, so that it opens without that one."""

    run: str
    encoding: str  # its label
    family: str  # a digest of its settings but the seed
    seed: int
    length: int  # the longest that it or any ancestor trained on
    steps: int  # its own and its ancestors'
    same_encoding: bool  # as its child, which then takes over the encoding's parameters too
    sized_for: int  # the training length that its encoding was built for


class TrainSettings(Options):
    length: int = Field(ge=2, le=limits.LENGTH)
    min_length: int | None = Field(None, ge=1, le=limits.LENGTH)
    steps: int = Field(ge=1, le=10**9)
    batch_size: int = Field(ge=1, le=limits.EXAMPLES)
    optimizer: Literal["muon", "adamw"]
    lr: float = Field(gt=0)
    muon_ratio: float = Field(gt=0)
    weight_decay: float = Field(ge=0)
    clip: float = Field(ge=0)
    warmup_steps: int = Field(ge=0)
    decay_share: float = Field(ge=0, le=1)
    growth_share: float = Field(ge=0, le=1)
    length_skew: float = Field(ge=0.1, le=10)
    start_length: int | None = Field(None, ge=1, le=limits.LENGTH)
    growth_power: float | None = Field(None, ge=0.1, le=10)
    shared_lengths: bool = False
    curriculum: bool = False
    average: float | None = Field(None, gt=0, lt=1)
    stop_at: float | None = Field(None, gt=0, le=1)
    init_from: str | Parent | None = None  # as written, and then as found
    extend: str | None = None
    precision: Literal["auto", "float32", "bf16"]
    checkpoint_every: int = Field(ge=1)
    log_every: int = Field(ge=1)


class EvalSettings(Options):
    lengths: list[str] | None = None  # as written: 512, 2k or 4x
    examples: Annotated[int, Field(ge=1, le=limits.EXAMPLES)] | Literal["auto"]
    every: int | None = Field(None, ge=1)
    seed: int = Field(ge=0, lt=2**63)
    extend: list[str] = Field(default_factory=list)
    task: list[dict[str, Any]] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _take_one_for_many(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = dict(data)
        for key in ("lengths", "extend", "task"):
            if isinstance(value := data.get(key), str):
                spaced = key != "extend" or ".py" not in value.lower()  # a path may hold spaces
                data[key] = value.replace(",", " ").split() if spaced else value.split(",")
            elif value is not None and not isinstance(value, list | tuple):
                data[key] = [value]
        if isinstance(lengths := data.get("lengths"), list | tuple):
            data["lengths"] = [str(length) for length in lengths]
        return data


class TopLevel(Options):
    """The keys of a config that are not sections."""

    label: str | None = Field(None, max_length=200, coerce_numbers_to_str=True)
    seed: int = Field(0, ge=0, lt=2**63)
    recipe: int | None = None

    @field_validator("recipe")
    @classmethod
    def _check_recipe(cls, number: int | None) -> int | None:
        if number is not None and number not in RECIPES:
            known = ", ".join(map(str, RECIPES))
            raise ValueError(f"this posx has no recipe {number}; choose from {known}, or upgrade")
        return number
