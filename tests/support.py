"""Tiny models, reference forward passes and scripted decoders."""

import copy
from functools import cache
from itertools import count

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from forkwise.bench.replay import Script, Scripted
from forkwise.data.trace import Fork, Span, Tag
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.models.init import new_tokenizer
from forkwise.models.support import enable_trees

SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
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


def _rows(logits, ids, temperature):
    runtime = ["<thread>", "</task>", "<join>", "<result>", "</join>"]
    allowed = sorted(i for t, i in vocabulary().tokenizer.get_vocab().items() if t not in runtime)
    rows = (logits[:, allowed] / temperature).log_softmax(-1)
    return zip(map(allowed.index, ids), rows, strict=True)


def plain_policy(model, prompt, thread, temperature=1.0, isolated=False, context=None):
    """The reference: each sampled token and its distribution, from a causal pass for each span."""
    context = context or prompt
    for part in thread.parts:
        if isinstance(part, Fork):
            for child in part.children:
                start = prompt if isolated else context
                yield from plain_policy(model, prompt, child, temperature, isolated, start)
            continue
        if part.sampled:
            ids = torch.tensor([context + part.ids], device=model.device)
            yield from _rows(model(ids).logits[0, len(context) - 1 : -1], part.ids, temperature)
        context += part.ids


def stitched_policy(model, prompt, root, temperature=1.0, isolated=False):
    """The reference for `cache` joins: transformers' own caches, concatenated by hand."""
    found = []

    def read(ids, chunks, position):
        """A chunk holds one span's keys and values, for each layer."""
        cache = DynamicCache()
        for chunk in chunks:
            for layer, (keys, values) in enumerate(chunk):
                cache.update(keys, values, layer)
        positions = torch.arange(position, position + len(ids))[None]
        logits = model(torch.tensor([ids]), position_ids=positions, cache=cache).logits
        own = [(x.keys[:, :, -len(ids) :], x.values[:, :, -len(ids) :]) for x in cache.layers]
        return [*chunks, own], position + len(ids), logits[0]

    def follow(thread, chunks, position, logits):
        for part in thread.parts:
            if isinstance(part, Fork):
                start = question if isolated else (chunks, position, logits)
                ends = [follow(child, *start) for child in part.children]
                for child, (seen, end) in zip(part.children, ends, strict=True):
                    if not part.race or child.end == "returned":
                        chunks = chunks + [c for c in seen if not any(c is own for own in chunks)]
                        position = max(position, end)
                continue
            last = logits[-1:]
            chunks, position, logits = read(part.ids, chunks, position)
            if part.sampled:
                found.extend(_rows(torch.cat([last, logits[:-1]]), part.ids, temperature))
        return chunks, position

    question = read(prompt, [], 0)
    follow(root, *question)
    return found


def script_of(plan, words, root=True):
    """One token for each character."""
    tokens = []
    for piece in plan.pieces(root):
        if isinstance(piece, list):
            tokens.append([script_of(child, words, root=False) for child in piece])
        elif isinstance(piece, Tag):
            tokens.append(words.ids[piece])
        else:
            tokens += [token for character in piece for token in words.encode(character)]
    return Script(tokens + [words.end] * root)


class ScriptedDecoder(Scripted):
    """No model: one scripted token a step for each request."""

    def __init__(self, context_length=10_000):
        self.context_length = context_length
        self.contexts, self.requests, self.numbers = {}, {}, count()
        self.submitted, self.loads = [], []  # the requests, and how many of them each step had

    def open(self, prefix):
        self.contexts[number := next(self.numbers)] = []
        return number

    def fork(self, context, keep=None):
        return self.assign(context, self.open(()))

    def absorb(self, context, child):
        assert {context, child} <= self.contexts.keys() - self.requests.keys()

    def submit(self, context, request):
        self.requests[context] = request
        self.submitted.append(request)

    def advance(self):
        self.loads.append(len(self.requests))
        ended = []
        for context, request in list(self.requests.items()):
            sampled = self.contexts[context]
            sampled.append(self.scripts[context].take())
            if sampled[-1] in request.stops or len(sampled) == request.max_tokens:
                ended.append((context, Span(tuple(sampled), sampled=True)))
                del self.requests[context]
                sampled.clear()
        return ended

    def peek(self, context):
        return Span(tuple(self.contexts[context]), sampled=True)

    def close(self, context):
        self.requests.pop(context, None)
        return Span(tuple(self.contexts.pop(context)), sampled=True)
