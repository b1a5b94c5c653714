"""`model.pretrained`: what a run keeps of a language model that was trained elsewhere."""

from pathlib import Path

from pydantic import Field

from posx.errors import OptionError
from posx.options import Options

KEY = "model.pretrained"


class ModelCard(Options):
    """Enough to name, plan and report the run without the model's files, or transformers."""

    name: str  # on the Hugging Face hub, or the path of a folder
    revision: str | None = None  # the hub's commit; None for a folder
    hash: str  # of its weights, config and tokenizer
    parameters: int = Field(ge=1)
    vocab_size: int = Field(ge=1)
    layers: int = Field(ge=1)
    width: int = Field(ge=1)
    heads: int = Field(ge=1)
    length: int | None = None  # the context length that its config states
    has_position_table: bool = False  # which ends at that length
    rope: bool = False

    @property
    def label(self) -> str:
        return Path(self.name).name

    def check_length(self, length: int, key: str = "") -> None:
        if self.has_position_table and length > (self.length or 0):
            raise OptionError(
                key,
                f"{self.label} has a table of {self.length:,} positions, so it can't read "
                f"{length:,} tokens; score at most {self.length:,}, or choose a model with RoPE",
            )
