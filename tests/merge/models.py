"""Tiny random checkpoints."""

import copy

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from forkwise.merge.io.checkpoint import open_checkpoint
from forkwise.merge.io.sources import Update, open_updates
from forkwise.merge.merge import write_merge
from forkwise.merge.methods.continual import Method
from forkwise.merge.tensors import MergePlan
from forkwise.storage.files import atomic_dir

WORDS = [f"w{number}" for number in range(20)]


def tiny(model_type="llama", **overrides):
    sizes = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 2}
    special = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **(sizes | special | overrides))
    return AutoModelForCausalLM.from_config(config)


def trained(model, seed, scale=0.02, rows=None):
    """A copy with noise on every parameter, and `rows` token rows if that is given."""
    model = copy.deepcopy(model)
    torch.manual_seed(seed)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += scale * torch.randn_like(parameter)
    return model


def save(model, folder, words=None, **options):
    model.save_pretrained(folder, **options)
    if words:
        vocabulary = WordLevel({word: row for row, word in enumerate(words)}, unk_token=words[0])
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary)).save_pretrained(folder)
    return folder


def save_chain(model, folder, scales=(0.02, 0.02)):
    """A base and its stages, each trained from the one before."""
    folders = [save(model, folder / "base")]
    for seed, scale in enumerate(scales, start=1):
        model = trained(model, seed, scale)
        folders.append(save(model, folder / f"stage{seed}"))
    return folders


def stored(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def rewrite(folder, tensors):
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})


def reload(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"]
    assert not info["mismatched_keys"]
    assert model(torch.tensor([[2, 3, 4]])).logits.isfinite().all()
    return model


def merge(
    base,
    others,
    out,
    *,
    method="gcwm",
    experts=False,
    stacked=None,
    dtype=None,
    progress=None,
    **plan,
):
    """As the command does it. Returns the conflict report."""
    method = Method(method) if isinstance(method, str) else method
    with atomic_dir(out) as folder:
        updates = open_updates(base, others, not experts, stacked)
        return write_merge(MergePlan(updates, method=method, **plan), folder, dtype, progress)


def merge_last(history, out, *, method="gcwm", **plan):
    """As a run does it, from each stage's start and end."""
    method = Method(method) if isinstance(method, str) else method
    updates = [Update(b.name, open_checkpoint(a), open_checkpoint(b)) for a, b in history]
    out.mkdir()
    return write_merge(MergePlan(updates, len(updates) - 1, method, **plan), out)
