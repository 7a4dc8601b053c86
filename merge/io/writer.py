"""Writing a merged model's config and its other small files."""

import json
import re
import shutil
from copy import deepcopy
from pathlib import Path

import torch

from forkwise.merge.io.checkpoint import Checkpoint
from forkwise.merge.io.roles import Architecture, read_architecture

SMALL_BYTES = 64 * 2**20

_NOT_COPIED = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".index.json"),
    *(".gguf", ".h5", ".msgpack", ".onnx", ".ot", ".tflite"),
    "adapter_config.json",  # with it, transformers would look for an adapter
    "README.md",  # a card has the scores of another model
    *(".jsonl", ".csv", ".tsv", ".parquet", ".xlsx", ".log"),  # a user's rows
)
_NAMED_TEMPLATES = "additional_chat_templates"


def copy_side_files(checkpoint: Checkpoint, folder: Path) -> None:
    """Copy what describes a model: config, tokenizer, chat templates and other small files."""
    for source in checkpoint.folders:
        # transformers prefers the file, which here would be the base's under an adapter's template.
        if _has_inline_template(source / "tokenizer_config.json"):
            (folder / "chat_template.jinja").unlink(missing_ok=True)
        for path in [*source.iterdir(), *source.glob(f"{_NAMED_TEMPLATES}/*")]:
            if not path.is_file() or path.name.startswith(".") or path.name.endswith(_NOT_COPIED):
                continue
            if path.stat().st_size <= SMALL_BYTES or path.name.startswith("tokenizer"):
                copy = folder / path.relative_to(source)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)


def amend_config(folder: Path, architecture: Architecture, dtype: torch.dtype) -> None:
    """Record in config.json the `dtype` to load in, and an adapter's new tokens or untied head."""
    path = folder / "config.json"
    stored = json.loads(path.read_bytes())
    config, name = deepcopy(stored), str(dtype).removeprefix("torch.")
    for section in (config, config.get("text_config") or {}):
        section |= {key: name for key in ("dtype", "torch_dtype") if key in section}
    was = read_architecture(folder)
    if was.token_rows != architecture.token_rows:
        config.get("text_config", config)["vocab_size"] = architecture.token_rows
    if was.tied and not architecture.tied:
        config["tie_word_embeddings"] = False
    if config != stored:
        path.write_text(json.dumps(config, indent=2) + "\n")


def _has_inline_template(tokenizer_config: Path) -> bool:
    text = tokenizer_config.read_bytes() if tokenizer_config.is_file() else b""
    return bool(re.search(rb'"chat_template":\s*["\[]', text))
