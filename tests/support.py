"""Tiny models, generated trees and a scripted decoder."""

import copy
from collections import deque
from functools import cache
from itertools import count

import torch
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from forkwise.data.text import Branch, escape, spawn
from forkwise.data.trace import Fork, Span, Tag
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.local import LocalDecoder
from forkwise.engine.support import enable_trees
from forkwise.rl.setup import new_tokenizer

SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,  # large, so that a wrong mask or position moves the logits
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8}
FAMILIES = {
    "llama": GROUPED,
    "qwen3": {**GROUPED, "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "mistral": {**GROUPED, "sliding_window": 5},
    "gpt2": {},
    "stablelm": GROUPED,  # its layers drop extra arguments
    "gemma2": {**GROUPED, "sliding_window": 5, "attn_logit_softcapping": 2.0},
    "gpt_oss": {**GROUPED, "sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
}


@cache
def vocabulary():
    tokenizer = new_tokenizer(["12 add"])
    tokenizer.add_tokens([tag.value for tag in Tag], special_tokens=True)
    return ModelVocabulary(tokenizer)


def plain_model(family, **changes):
    """With transformers' own eager attention, and spare output rows beyond the tokenizer."""
    torch.manual_seed(0)
    settings = {**SHAPE, **FAMILIES.get(family, {}), "vocab_size": 128, **changes}
    config = AutoConfig.for_model(family, **settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def as_tree_model(plain):
    model = copy.deepcopy(plain)
    enable_trees(model)
    return model


@cache
def model_pair(family):
    plain = plain_model(family)
    return plain, as_tree_model(plain)


def traces(plain_text):
    """A strategy for the text form of complete traces."""
    branch = st.builds(Branch, plain_text, plain_text, st.none() | plain_text)
    fork = st.lists(branch, min_size=1, max_size=4).map(spawn)
    piece = st.tuples(plain_text.map(escape), fork).map("".join)
    return st.tuples(st.lists(piece, max_size=3).map("".join), plain_text.map(escape)).map("".join)


def plain_policy(model, context, thread, temperature=1.0):
    """The reference: each sampled token and its distribution, from a causal pass for each span."""
    runtime = ["<thread>", "</task>", "<join>", "<result>", "</join>"]
    allowed = sorted(i for t, i in vocabulary().tokenizer.get_vocab().items() if t not in runtime)
    for part in thread.parts:
        if isinstance(part, Fork):
            for child in part.children:
                yield from plain_policy(model, context, child, temperature)
            continue
        if part.sampled:
            logits = model(torch.tensor([context + part.ids])).logits[0, len(context) - 1 : -1]
            rows = (logits[:, allowed] / temperature).log_softmax(-1)
            yield from zip(map(allowed.index, part.ids), rows, strict=True)
        context += part.ids


class Script:
    """The tokens that a thread is to sample, and the scripts of the children it will have."""

    def __init__(self, tokens=(), children=()):
        self.tokens = deque(tokens)
        self.children = deque(children)

    @classmethod
    def of(cls, thread):
        spans = [p for p in thread.parts if isinstance(p, Span) and p.sampled]
        children = [cls.of(c) for p in thread.parts if isinstance(p, Fork) for c in p.children]
        return cls([token for span in spans for token in span.ids], children)


class Scripted:
    """Hands the episodes' scripts to contexts as the scheduler forks them."""

    def follow(self, roots):
        self.roots, self.scripts = deque(roots), {}
        return self

    def assign(self, parent, child):
        waiting = self.scripts[parent].children if parent in self.scripts else self.roots
        self.scripts[child] = waiting.popleft()
        return child


class ForcedDecoder(Scripted, LocalDecoder):
    """The real decoder, made to pick given tokens, so that any tree can be put through it."""

    def fork(self, context):
        return self.assign(context, super().fork(context))

    def _choose(self, log_probs):
        return torch.tensor([[self.scripts[n].tokens.popleft()] for n in self._requests])


class ScriptedDecoder(Scripted):
    """No model: one scripted token a step for each request."""

    def __init__(self, context_length=10_000):
        self.context_length = context_length
        self.contexts, self.requests, self.numbers = {}, {}, count()
        self.steps, self.submitted = 0, []

    def open(self, prefix):
        self.contexts[number := next(self.numbers)] = []
        return number

    def fork(self, context):
        return self.assign(context, self.open(()))

    def submit(self, context, request):
        self.requests[context] = request
        self.submitted.append(request)

    def advance(self):
        self.steps += 1
        ended = []
        for context, request in list(self.requests.items()):
            sampled = self.contexts[context]
            sampled.append(self.scripts[context].tokens.popleft())
            if sampled[-1] in request.stops or len(sampled) == request.max_tokens:
                ended.append((context, Span(tuple(sampled), sampled=True)))
                del self.requests[context]
                sampled.clear()
        return ended

    def close(self, context):
        self.requests.pop(context, None)
        return Span(tuple(self.contexts.pop(context)), sampled=True)
