"""The trees of `rollout`, against llama.cpp's server with parallel slots and prompt caching.

The server cannot be made to take given tokens. It samples equally many, and its next prompts hold
those, so that its cache serves them as it would in use.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from forkwise.bench import rollout
from forkwise.bench.llama_server import Complete, serving
from forkwise.bench.subject import Subject
from forkwise.bench.timing import Result, check_count, check_same, clock, result, run_in_turn
from forkwise.bench.workload import calls, rollouts
from forkwise.data.packing import pack
from forkwise.data.trace import Fork, Ids, Span, Thread, Trace
from forkwise.errors import UserError
from forkwise.models.gguf import write_gguf
from forkwise.models.logprobs import collate

# The fastest that were found: see docs/performance.md.
_SLOTS = 16
_FLAGS = (
    *("--parallel", _SLOTS, "--ctx-size", 512 * _SLOTS, "--no-kv-unified", "--flash-attn", "off"),
    *("--cache-type-k", "f32", "--cache-type-v", "f32"),
)
_SAMPLING = {"samplers": ["temperature"], "temperature": 1, "ignore_eos": True}


def measure(subject: Subject) -> Result:
    if torch.cuda.is_available() or subject.dtype != torch.float32:
        raise UserError("the benchmark 'llama' runs on a CPU, in float32")
    traces = rollouts(subject)
    with tempfile.TemporaryDirectory() as scratch:
        weights = Path(scratch, "model.gguf")
        write_gguf(subject.weights, subject.vocabulary, weights, ids_only=True)
        with serving(weights, *_FLAGS) as server:
            _check_weights(server.complete, subject, calls(traces)[-1].context)

        def baseline() -> tuple[float, Tensor]:
            """Time a fresh server, since a used one would have every prompt in its cache."""
            with serving(weights, *_FLAGS) as server, ThreadPoolExecutor(len(traces)) as pool:
                start = clock()
                sampled = pool.map(lambda t: _run(server.complete, t.prompt, t.root), traces)
                tokens = torch.tensor([token for ids in sampled for token in ids])
                return clock() - start, tokens

        seconds, computed = run_in_turn(subject, {"ours": rollout.ours(subject), "llama": baseline})
    check_count(computed["ours"], computed["llama"])
    return result(seconds["ours"], seconds["llama"], "seconds", costs=True)


def _run(complete: Complete, context: Ids, thread: Thread) -> list[int]:
    """Run a thread and its children on the server, and return all the tokens that they sampled."""
    sampled: list[int] = []
    for part in thread.parts:
        if isinstance(part, Fork):
            with ThreadPoolExecutor(len(part.children)) as pool:
                for ids in pool.map(partial(_run, complete, context), part.children):
                    sampled += ids
        elif part.sampled:
            count = len(part.ids)
            reply = complete(prompt=context, n_predict=count, return_tokens=True, **_SAMPLING)
            sampled += reply["tokens"]
            context += tuple(reply["tokens"])
        else:
            context += part.ids
    return sampled


@torch.no_grad()
def _check_weights(complete: Complete, subject: Subject, context: Ids) -> None:
    """Check the server's logprobs against ours. It is not timed, since logprobs slow the server."""
    reply = complete(prompt=context, n_predict=32, n_probs=1, **_SAMPLING)
    picks = reply["completion_probabilities"]
    span = Span(tuple(pick["id"] for pick in picks), sampled=True)
    model = subject.ours()
    batch = collate(pack(Trace(context, Thread((span,)))), model.device)
    ours = batch.head(model).logits(slice(None)).log_softmax(1)
    ours = ours.gather(1, batch.targets[:, None])[:, 0]
    check_same(ours, torch.tensor([pick["logprob"] for pick in picks]), subject.dtype)
