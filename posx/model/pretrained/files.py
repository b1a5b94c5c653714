"""Finding, downloading, hashing and loading a model. No pickle or remote code is ever loaded."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from posx import devices
from posx.config.pretrained import ADDED_SCALINGS, KEY, ModelCard
from posx.errors import FileError, InputError, PosxError

_WEIGHTS = "model*.safetensors"
# All that decides a score, and all that is downloaded.
_FILES = [
    _WEIGHTS,
    "model.safetensors.index.json",
    "config.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*_tokens*.json",
]
_ADAPTER = "adapter_config.json"
_SAFELY = {"trust_remote_code": False, "local_files_only": True}


def describe(name: str | Path) -> ModelCard:
    """A Path is a folder, and text is a name on the hub. Downloads what is missing."""
    with _loading(name) as transformers:
        folder = Path(name)
        revision = None
        if isinstance(name, str):
            with _without_bars(transformers):
                folder = _download(name, name.partition("@")[2] or None, ["config.json", _ADAPTER])
            revision = folder.name
        config = _read_config(transformers, folder, name)
        with torch.device("meta"):
            weightless = transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=False, attn_implementation="eager"
            )
        parameters = sum(parameter.numel() for parameter in weightless.parameters())
        if revision:
            cached = any(folder.glob(_WEIGHTS))
            if not cached:
                _refuse_hopeless_download(name, parameters)
            with _without_bars(transformers) if cached else nullcontext():
                _download(str(name), revision, _FILES)
        config = config.get_text_config()
        embedding = weightless.get_input_embeddings()
        length = getattr(config, "max_position_embeddings", getattr(config, "max_seq_len", None))
        return ModelCard(
            name=str(name),
            revision=revision,
            hash=_hash(folder, name),
            parameters=parameters,
            vocab_size=embedding.num_embeddings,
            layers=config.num_hidden_layers,
            width=embedding.embedding_dim,
            heads=getattr(config, "num_attention_heads", 1),
            length=length,
            has_position_table=length is not None and _has_table(weightless, length),
            rope=has_rope(config),
            scaling=_added_scaling(config),
            squares=_count_squares(config, weightless._supports_sdpa),
        )


def has_rope(config: Any) -> bool:
    rotates = any(getattr(config, key, None) for key in ("rope_parameters", "rotary_dim"))
    return rotates and not getattr(config, "alibi", False)


def load(card: ModelCard, dtype: torch.dtype) -> tuple[Any, Any]:
    """transformers' model and tokenizer, from the very files that the card was made of."""
    with _loading(card.name) as transformers:
        folder = _folder_of(card)
        config = _read_config(transformers, folder, card.name)
        fused = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._supports_sdpa
        with _without_bars(transformers):
            network, found = transformers.AutoModelForCausalLM.from_pretrained(
                folder,
                config=config,
                dtype=dtype,
                use_safetensors=True,
                output_loading_info=True,
                # Named here, since a config could name a kernel to fetch from the hub.
                attn_implementation="sdpa" if fused else "eager",
                **_SAFELY,
            )
        if missing := sorted(found["missing_keys"]):  # transformers would leave them random
            raise InputError(f"{card.name} has no weights for {missing[0]}; save the whole model")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_SAFELY)
        if not tokenizer("a", add_special_tokens=False)["input_ids"]:
            raise InputError(f"{card.name} has no tokenizer; save its files beside the model's")
        return network.eval(), tokenizer


def load_config(card: ModelCard) -> Any:
    with _loading(card.name) as transformers:
        return _read_config(transformers, _folder_of(card), card.name)


def _folder_of(card: ModelCard) -> Path:
    """A model that was downloaded once needs no network."""
    for offline in (True, False):
        with suppress(FileNotFoundError) if offline else nullcontext():
            folder = Path(card.name)
            if card.revision:
                folder = _download(card.name, card.revision, _FILES, offline)
            if any(folder.glob(_WEIGHTS)) and _hash(folder, card.name) == card.hash:
                return folder
    raise FileError(
        f"{card.name} no longer holds the model that this run scores; "
        f"if that has moved, pass --set {KEY}=NEW"
    )


def _read_config(transformers: Any, folder: Path, name: str | Path) -> Any:
    if (folder / _ADAPTER).exists():
        raise InputError(
            f"{name} has an adapter such as LoRA ({_ADAPTER}), which posx doesn't apply; "
            "merge it with peft's merge_and_unload, and give a folder from save_pretrained"
        )
    if not (folder / "config.json").is_file():
        raise InputError(f"{name} has no config.json; give a folder that save_pretrained wrote")
    stated = json.loads((folder / "config.json").read_bytes())
    kind = stated.get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        code = ", and posx never runs a model's own code" if "auto_map" in stated else ""
        raise InputError(
            f"transformers {transformers.__version__} has no model of {name}'s type, {kind}"
            f"{code}; upgrade transformers, or choose another model"
        )
    if "quantization_config" in stated:
        raise InputError(f"{name} is quantized; give the model that it was made from")
    config = transformers.AutoConfig.from_pretrained(folder, **_SAFELY)
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        or config.is_encoder_decoder
        or (masked and not stated.get("is_decoder"))
    ):
        raise InputError(
            f"{name} is of type {kind}, which is not a causal language model; "
            "choose one that predicts the next token, such as EleutherAI/pythia-70m"
        )
    # Either of these could lead transformers to a pickle.
    listed = {stated.get("transformers_weights", "model.safetensors")}
    with suppress(FileNotFoundError):
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        listed |= set(index["weight_map"].values())
    if not all(Path(file).match(_WEIGHTS) and Path(file).name == file for file in listed):
        raise _no_safetensors(name)
    return config


def _has_table(weightless: Any, length: int) -> bool:
    """OPT's table has two rows to spare, and GPT-J keeps its sines in a buffer."""
    if weightless.config.model_type == "mpt":  # which builds its table of biases in each pass
        return True
    if any(hasattr(module, "make_weights") for module in weightless.modules()):  # as XGLM's grows
        return False
    others = set(weightless.modules()) - {weightless.get_input_embeddings()}
    tables = [module.weight for module in others if isinstance(module, nn.Embedding)]
    tables += [buffer for buffer in weightless.buffers() if buffer.ndim > 1]
    return any(0 <= table.shape[-2] - length <= 2 for table in tables)


def _added_scaling(config: Any) -> str | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ADDED_SCALINGS:
        return None
    factor = rope["factor"]
    if factor is None:
        factor = config.max_position_embeddings / rope["original_max_position_embeddings"]
    return f"{rope['rope_type']} x{factor:g}"


def _count_squares(config: Any, fused: bool) -> int:
    """A window takes a mask, and eager attention takes each head's scores before and after."""
    heads = getattr(config, "num_attention_heads", 0)
    if heads and (not fused or getattr(config, "alibi", False)):
        return 3 * heads + 2
    limits = (getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size"))
    return 2 if any(limits) else 0


def _refuse_hopeless_download(name: str | Path, parameters: int) -> None:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    room = max(map(devices.usable_memory, [torch.device("cpu"), *gpus]))
    if 2 * parameters > room:
        raise InputError(
            f"{name} needs {2 * parameters / 1e9:,.1f} GB even in bf16, and this machine has "
            f"{room / 1e9:,.1f} GB; choose a smaller model, or if it is to run elsewhere, "
            f"first run `hf download {str(name).replace('@', ' --revision ')}`"
        )


def _download(name: str, revision: str | None, files: list[str], offline: bool = False) -> Path:
    from huggingface_hub import snapshot_download

    folder = snapshot_download(
        name.partition("@")[0],
        revision=revision,
        allow_patterns=files,
        ignore_patterns="*/*",
        local_files_only=offline,
    )
    return Path(folder)


def _hash(folder: Path, name: str | Path) -> str:
    if not any(folder.glob(_WEIGHTS)):
        raise _no_safetensors(name)
    paths = sorted({path for pattern in _FILES for path in folder.glob(pattern) if path.is_file()})
    hashes = (_hash_file(path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)
    return hashlib.sha256("".join(hashes).encode()).hexdigest()


@cache
def _hash_file(path: Path, size: int, modified: int) -> str:
    hasher = hashlib.sha256(path.name.encode())
    with path.open("rb") as source:
        while block := source.read(2**20):
            hasher.update(block)
    return hasher.hexdigest()


def _no_safetensors(name: str | Path) -> InputError:
    return InputError(
        f"{name} has no weights in safetensors files, and posx never loads a pickle, which can run "
        "code; if you trust it, load it with transformers and give a folder from save_pretrained"
    )


@contextmanager
def _without_bars(transformers: Any) -> Iterator[None]:
    """Only a download takes long enough to need one."""
    shown = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            transformers.logging.enable_progress_bar()


@contextmanager
def _loading(name: str | Path) -> Iterator[Any]:
    """Gives transformers, and turns what it or the hub raises into advice."""
    try:
        import transformers
        from huggingface_hub import errors
    except ImportError as error:
        raise InputError(
            'this needs transformers; in posx\'s folder, run pip install ".[pretrained]"'
        ) from error
    try:
        yield transformers
    except PosxError:
        raise
    except errors.GatedRepoError as error:
        repository = str(name).partition("@")[0]
        raise InputError(
            f"{name} is gated; accept its terms at https://huggingface.co/{repository}, "
            "and run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"{name} names a revision that the model lacks; after @ comes a branch, tag or commit"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{name} is neither a folder nor a model on the Hugging Face hub; check the name, as "
            "in EleutherAI/pythia-70m, or run `hf auth login` if it is private"
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise InputError(
            f"{name} is not downloaded yet, and the Hugging Face hub can't be reached or refused "
            "it; check the name, the network and HF_HUB_OFFLINE, or give a folder that holds it"
        ) from error
    except Exception as error:  # safetensors, tokenizers and httpx each have classes of their own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"can't load {name}: {reason}") from error
