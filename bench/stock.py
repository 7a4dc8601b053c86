"""The baseline: generating and scoring calls with plain transformers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList, PreTrainedModel

from forkwise.bench.timing import clock
from forkwise.bench.workload import Call
from forkwise.data.trace import Ids
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.models.logprobs import policy


class ForcedTokens(LogitsProcessor):
    """Makes `generate` take given tokens, and records their logprobs."""

    def __init__(self, rows: Sequence[Ids], vocabulary: ModelVocabulary) -> None:
        longest = max(map(len, rows))
        padded = [row + (vocabulary.end,) * (longest - len(row)) for row in rows]
        self._tokens = torch.tensor(padded)
        self._vocabulary = vocabulary
        self.logprobs: list[Tensor] = []
        self.steps: list[float] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        tokens = self._tokens[:, len(self.steps), None].to(scores.device)
        self.logprobs.append(policy(scores, self._vocabulary, 1.0).gather(1, tokens))
        self.steps.append(clock())
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0)


def generate(
    model: Any, vocabulary: ModelVocabulary, calls: Sequence[Call], *, sample: bool
) -> tuple[list[Tensor], list[float]]:
    """Generate the calls as one batch. Return each one's logprobs, and when each step ended."""
    forcing = ForcedTokens([call.sampled for call in calls], vocabulary)
    ids, mask = left_padded([call.context for call in calls], model.device)
    model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=max(len(call.sampled) for call in calls),
        logits_processor=LogitsProcessorList([forcing]),
        **({"do_sample": True, "top_k": 0} if sample else {"do_sample": False}),
    )
    rows = zip(torch.cat(forcing.logprobs, 1), calls, strict=True)
    return [row[: len(call.sampled)] for row, call in rows], forcing.steps


def scores(model: PreTrainedModel, vocabulary: ModelVocabulary, calls: Sequence[Call]) -> Tensor:
    """Compute the logprobs of the calls' tokens in one forward pass, with one row for each call."""
    ids, mask = left_padded([call.context + call.sampled for call in calls], model.device)
    lengths = torch.tensor([len(call.sampled) for call in calls], device=model.device)
    longest = int(lengths.max())
    logits = model(
        ids[:, :-1],
        attention_mask=mask[:, :-1],
        position_ids=(mask[:, :-1].cumsum(1) - 1).clamp(min=0),
        logits_to_keep=longest,
        use_cache=False,
    ).logits
    sampled = torch.arange(longest, 0, -1, device=model.device) <= lengths[:, None]
    log_probs = policy(logits[sampled].float(), vocabulary, 1.0)
    return log_probs.gather(1, ids[:, -longest:][sampled][:, None])[:, 0]


def left_padded(rows: Sequence[Ids], device: torch.device) -> tuple[Tensor, Tensor]:
    longest = max(map(len, rows))
    ids = [[0] * (longest - len(row)) + list(row) for row in rows]
    mask = [[0] * (longest - len(row)) + [1] * len(row) for row in rows]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)
