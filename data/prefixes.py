"""What prompts begin with in common, such as a chat template's head and a system prompt."""

from collections.abc import Iterable
from itertools import pairwise

from forkwise.data.trace import Ids

# Fewer tokens are not worth a segment of their own, and prompts share a few by chance.
MIN_SHARED = 8
_STRIDE = 64  # tokens that are compared at once


def common_length(first: Ids, second: Ids) -> int:
    length, start = min(len(first), len(second)), 0
    while start < length and first[start : start + _STRIDE] == second[start : start + _STRIDE]:
        start += _STRIDE
    return next((i for i in range(start, length) if first[i] != second[i]), length)


def distinct_tokens(prompts: Iterable[Ids]) -> int:
    """Count the tokens of some prompts, and those that several begin with only once."""
    ordered = sorted(prompts)
    return sum(map(len, ordered)) - sum(common_length(*pair) for pair in pairwise(ordered))


def split_prompts(prompts: Iterable[Ids]) -> dict[Ids, list[Ids]]:
    """Cut each prompt where it parts from the others, so that what they share is equal pieces."""
    ordered = sorted(set(prompts))
    common = [common_length(*pair) for pair in pairwise(ordered)]
    before, after = _branch_points(common), _branch_points(common[::-1])[::-1]
    pieces = {}
    for prompt, left, right in zip(ordered, before, after, strict=False):
        cuts = [0]
        for cut in sorted({*left, *right} - {len(prompt)}):
            if cut - cuts[-1] >= MIN_SHARED:
                cuts.append(cut)
        pieces[prompt] = [prompt[start:stop] for start, stop in pairwise([*cuts, len(prompt)])]
    return pieces


def _branch_points(common: list[int]) -> list[list[int]]:
    """List the lengths that each sorted prompt shares with earlier ones, given its neighbours'."""
    points: list[list[int]] = [[]]
    for length in common:
        points.append([*(point for point in points[-1] if point < length), length])
    return points
