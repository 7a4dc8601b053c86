"""The scores of sampled tokens, computed in chunks, so that no tensor is [tokens, vocabulary].

TRL has chunked kernels too. They apply a soft cap after the bias that masks tokens, which undoes
the mask, and taking the logprobs and the KL from them needs twice the matrix products.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from forkwise.data.vocabulary import ModelVocabulary
from forkwise.models.cpu.linear import fast_linear
from forkwise.models.head import Head
from forkwise.models.logprobs import PackedBatch, policy

# The logits in one chunk. On a CPU that is just under 32 MiB, above which glibc maps new pages.
CPU_CHUNK, GPU_CHUNK = 8_000_000, 2**27

Statistic = Callable[[Tensor], Tensor]  # from logprobs [tokens, vocabulary] to one number a token


@dataclass(frozen=True)
class TokenScores:
    """What a loss or an evaluation needs to know of the policy at T sampled tokens."""

    logprobs: Tensor  # [T], of the tokens that were sampled
    kl: Tensor  # [T], exact, from the policy to the reference; zero with no reference
    statistic: Tensor  # [T], with no gradient; zero if none was asked for
    watched: Tensor  # [T, K], the logprobs of K more tokens, the same at every position
    reference_watched: Tensor  # [T, K], those under the reference; zero with no reference


def token_scores(
    model: nn.Module,
    batch: PackedBatch,
    vocabulary: ModelVocabulary,
    temperature: float = 1.0,
    *,
    reference: Head | None = None,
    statistic: Statistic | None = None,
    watched: Sequence[int] = (),
) -> TokenScores:
    """Score a batch's sampled tokens. `reference` is another model's head on the same batch."""
    head = batch.head(model)
    others = batch.targets.new_tensor(watched).expand(len(batch.targets), -1)
    targets = torch.cat([batch.targets[:, None], others], 1)
    scoring = _Scoring(head, reference, targets, vocabulary, temperature, statistic)
    with torch.autocast(head.hidden.device.type, enabled=False):
        scores = _ChunkedScores.apply(scoring, head.hidden, head.weight, head.bias)  # type: ignore[no-untyped-call]
    logprobs, kl, statistics, of_reference = scores
    return TokenScores(logprobs[:, 0], kl, statistics, logprobs[:, 1:], of_reference[:, 1:])


def entropy(log_probs: Tensor) -> Tensor:
    return -log_probs.exp().mul_(log_probs).sum(1)


@dataclass(frozen=True)
class _Chunk:
    """The distributions at a few tokens. Each tensor is [tokens, vocabulary]."""

    log_probs: Tensor
    log_ratios: Tensor | None  # of the policy to the reference
    slopes: Tensor | None  # of the soft cap


@dataclass(frozen=True)
class _Scoring:
    head: Head
    reference: Head | None
    targets: Tensor  # [T, 1 + K]: the sampled token, then the watched ones
    vocabulary: ModelVocabulary
    temperature: float
    statistic: Statistic | None

    def slices(self) -> list[slice]:
        size = max((CPU_CHUNK if self.targets.is_cpu else GPU_CHUNK) // len(self.head.weight), 1)
        return [slice(start, start + size) for start in range(0, len(self.targets), size)]

    def chunk(self, tokens: slice) -> _Chunk:
        logits, cap = self.head.logits(tokens), self.head.softcap
        log_probs, ratios = policy(logits, self.vocabulary, self.temperature), None
        slopes = 1 - logits.div_(cap).square_() if cap else None
        del logits
        if self.reference is not None:
            ratios = policy(self.reference.logits(tokens), self.vocabulary, self.temperature)
            torch.sub(log_probs, ratios, out=ratios)
        return _Chunk(log_probs, ratios, slopes)


class _ChunkedScores(torch.autograd.Function):
    """The backward pass computes each chunk again, but for the last: a short batch has only one."""

    @staticmethod
    def forward(ctx: Any, scoring: _Scoring, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        targets = scoring.targets
        logprobs, of_reference = (torch.zeros_like(targets, dtype=torch.float32) for _ in range(2))
        kl, statistic = (logprobs.new_zeros(len(targets)) for _ in range(2))
        last: list[_Chunk] = []
        for tokens in scoring.slices():
            last.clear()
            last.append(chunk := scoring.chunk(tokens))
            logprobs[tokens] = chunk.log_probs.gather(1, targets[tokens])
            if chunk.log_ratios is not None:
                kl[tokens] = chunk.log_probs.exp().mul_(chunk.log_ratios).sum(1)
                ratios = chunk.log_ratios.gather(1, targets[tokens])
                of_reference[tokens] = logprobs[tokens] - ratios
            if scoring.statistic:
                statistic[tokens] = scoring.statistic(chunk.log_probs)
            del chunk
        ctx.save_for_backward(kl)
        ctx.scoring, ctx.last = scoring, last
        ctx.mark_non_differentiable(statistic, of_reference)
        return logprobs, kl, statistic, of_reference

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        scoring: _Scoring = vars(ctx).pop("scoring")  # or the heads would live as long as the loss
        (kl,), head = ctx.saved_tensors, scoring.head
        scale = head.scale / scoring.temperature
        by_logprob, by_kl = grad_outputs[0] * scale, grad_outputs[1][:, None] * scale
        # Sums over chunks are kept in float32, as bfloat16 would drop the later terms.
        hidden, weight, bias = (
            torch.zeros_like(tensor, dtype=torch.float32) if needed and tensor is not None else None
            for tensor, needed in zip(
                (head.hidden, head.weight, head.bias), ctx.needs_input_grad[1:], strict=True
            )
        )
        for tokens in reversed(scoring.slices()):
            gradient = _logit_gradient(
                ctx.last.pop() if ctx.last else scoring.chunk(tokens),
                scoring.targets[tokens],
                by_logprob[tokens],
                by_kl[tokens],
                kl[tokens, None],
            ).to(head.weight.dtype)
            if hidden is not None:
                hidden[tokens] = fast_linear(gradient, head.weight.T, None)
            if weight is not None:
                _add_product(weight, gradient.T, head.hidden[tokens])
            if bias is not None:
                bias += gradient.sum(0, dtype=torch.float32)
            del gradient
        return None, hidden, weight, bias


def _logit_gradient(
    chunk: _Chunk, targets: Tensor, by_logprob: Tensor, by_kl: Tensor, kl: Tensor
) -> Tensor:
    """Turn a chunk, in place, into the gradient of the logits. The others have a row a token.

    A logprob gives `onehot - p`, and the KL gives `p * (log_ratio - kl)`.
    """
    gradient = chunk.log_probs.exp_()
    by_all = by_logprob.sum(1, keepdim=True)
    if chunk.log_ratios is None:
        gradient.mul_(-by_all)
    else:
        gradient.mul_(chunk.log_ratios.mul_(by_kl).sub_(by_kl * kl + by_all))
    gradient.scatter_add_(1, targets, by_logprob)
    return gradient if chunk.slopes is None else gradient.mul_(chunk.slopes)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    elif left.dtype is torch.bfloat16:  # a CPU has no product of mixed types
        total += left @ right
    else:
        total.addmm_(left.float(), right.float())
