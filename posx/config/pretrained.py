"""`model.pretrained`: what a run keeps of a language model that was trained elsewhere."""

from pathlib import Path

from pydantic import Field

from posx.errors import OptionError
from posx.options import Options

KEY = "model.pretrained"
# What people add to a config to run a model past its length. Other scalings come from training.
ADDED_SCALINGS = ("linear", "dynamic", "yarn")


class ModelCard(Options):
    """Enough to name, plan and report the run without the model's files, or transformers."""

    name: str  # on the Hugging Face hub, with any @revision, or the path of a folder
    revision: str | None = None  # the hub's commit; None for a folder
    hash: str  # of its weights, config and tokenizer
    parameters: int = Field(ge=1)
    vocab_size: int = Field(ge=1)
    layers: int = Field(ge=1)
    width: int = Field(ge=1)
    heads: int = Field(ge=1)
    length: int | None = None  # the context length that its config states
    length_given: bool = False  # whether the user has said what length it was trained at
    has_position_table: bool = False  # which ends at its config's length
    rope: bool = False
    scaling: str | None = None  # one that its config adds to RoPE, such as "yarn x4"
    squares: int = 0  # the T x T matrices that transformers' attention holds at once

    @property
    def label(self) -> str:
        name = self.name.partition("/")[2] if self.revision else Path(self.name).name
        name = name or self.name
        return f"{name} [{self.scaling}]" if self.scaling else name

    def check_length(self, length: int, key: str = "") -> None:
        if self.has_position_table and length > (self.length or 0):
            raise OptionError(
                key,
                f"{self.label} has a table of {self.length:,} positions, so it can't read "
                f"{length:,} tokens; score at most {self.length:,}, or choose a model with RoPE",
            )
