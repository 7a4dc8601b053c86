"""Time the ways to run a decoding step on a CPU, and the wait before the first step of each.

The compilers get a step with fixed shapes and frozen weights, which is their best case.
Run it on an idle machine. The figures go to results/compilers.json.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from statistics import median
from typing import Any

import torch
from experiment import argument_parser, write_results
from torch import Tensor, nn
from torch._inductor import aoti_compile_and_package, aoti_load_package
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from forkwise.bench import threads
from forkwise.bench.names import GOAL_SHAPE
from forkwise.bench.replay import ForcedDecoder
from forkwise.bench.subject import Subject
from forkwise.bench.timing import check_same
from forkwise.configs.schema import Engine

SEED = 0  # the benchmark fixes its own seed
_STEPS = 16
_FROZEN = {"freezing": True}

Rate = Callable[[], float]  # measures tokens a second


class Step(nn.Module):
    """One token of each thread after a shared prompt. Nothing is written to a KV cache."""

    def __init__(self, model: Any, prompt: Tensor) -> None:
        super().__init__()
        self.model, self.position = model, prompt.shape[1]
        cached = model(prompt).past_key_values.layers
        self.cache = nn.Buffer(torch.stack([torch.stack([c.keys, c.values]) for c in cached]))

    def forward(self, ids: Tensor) -> Tensor:
        body, width = self.model.model, len(ids)
        x = body.embed_tokens(ids[None])
        angles = body.rotary_emb(x, torch.full((1, width), self.position))
        mask = torch.cat([torch.ones(width, self.position), torch.eye(width)], 1).bool()
        for index, layer in enumerate(body.layers):
            own, normed = layer.self_attn, layer.input_layernorm(x)
            query, key, value = (
                matrix(normed).view(1, width, -1, own.head_dim).transpose(1, 2)
                for matrix in (own.q_proj, own.k_proj, own.v_proj)
            )
            query, key = apply_rotary_pos_emb(query, key, *angles)
            keys, values = (
                torch.cat([self.cache[index, i], n], 2) for i, n in enumerate((key, value))
            )
            mixed = nn.functional.scaled_dot_product_attention(
                query, keys, values, mask, enable_gqa=True
            )
            x = x + own.o_proj(mixed.transpose(1, 2).flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        logits: Tensor = self.model.lm_head(body.norm(x))[0]
        return logits


def ahead_of_time(step: nn.Module, ids: Tensor) -> Any:
    exported = torch.export.export(step, (ids,))
    return aoti_load_package(aoti_compile_and_package(exported, inductor_configs=_FROZEN))


def rate_of(step: Callable[[Tensor], Tensor], ids: Tensor) -> float:
    start = time.perf_counter()
    for _ in range(_STEPS):
        step(ids)
    return _STEPS * len(ids) / (time.perf_counter() - start)


def engine_rate(subject: Subject, width: int, *, general: bool) -> Rate:
    model, tree = subject.ours(), threads.spawns(subject, [width])[width]
    if general:
        model.register_forward_hook(lambda *_: None)  # a model with a hook runs layer by layer
    decoder = ForcedDecoder(model, subject.vocabulary)
    return lambda: threads.ours(decoder, subject, tree)[0]


@torch.no_grad()
def main(width: int, repeats: int) -> int:
    subject = Subject(GOAL_SHAPE, Engine())
    prompt, ids = torch.arange(subject.prompt_tokens)[None], torch.arange(width)
    step = Step(subject.stock(), prompt)
    expected = subject.weights(torch.cat([prompt[0], ids[-1:]])[None]).logits[0, -1]
    builders: dict[str, Callable[[nn.Module], Any]] = {
        "PyTorch's kernels": lambda module: module,
        "`torch.compile`": partial(torch.compile, fullgraph=True, options=dict(_FROZEN)),
        "AOTInductor": partial(ahead_of_time, ids=ids),
    }
    sides, waits = {}, {}
    for name, build in builders.items():
        module, start = deepcopy(step), time.perf_counter()
        built = build(module)
        check_same(built(ids)[-1], expected, torch.float32)
        sides[name], waits[name] = partial(rate_of, built, ids), time.perf_counter() - start
        print(f"{name} is ready after {waits[name]:.0f} s", flush=True)
    sides["forkwise, layer by layer"] = engine_rate(subject, width, general=True)
    sides["forkwise, in one call"] = engine_rate(subject, width, general=False)
    rounds = [{name: side() for name, side in sides.items()} for _ in range(repeats)]
    table = {
        name: {"rate": median(r[name] for r in rounds), "wait": waits.get(name)} for name in sides
    }
    arguments = ["--width", str(width), "--repeats", str(repeats)]
    return write_results("compilers", [SEED], {"ways": table}, {}, arguments)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--width", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=5)
    with tempfile.TemporaryDirectory() as cold:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cold
        sys.exit(main(**vars(parser.parse_args())))
