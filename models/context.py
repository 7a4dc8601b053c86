"""A model's context window, and the problems that fit into it."""

from collections.abc import Iterable, Sequence

from transformers import PreTrainedConfig

from forkwise.data.left_out import LeftOut
from forkwise.data.problems import Problem
from forkwise.data.tokenization import overflow_reason
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.errors import UserError


def context_length(config: PreTrainedConfig) -> int:
    return int(config.get_text_config().max_position_embeddings)


def check_prompts(
    problems: Iterable[Problem], config: PreTrainedConfig, vocabulary: ModelVocabulary
) -> None:
    """Refuse a problem that the model cannot be asked. Nothing is ever cut to fit."""
    for problem in problems:
        _check_prompt(problem, context_length(config), vocabulary)


def usable_prompts(
    problems: Sequence[Problem], config: PreTrainedConfig, vocabulary: ModelVocabulary, name: str
) -> tuple[list[Problem], LeftOut]:
    """Split training problems into those that fit the model, and rows of files that do not."""
    kept, left_out = [], LeftOut()
    for problem in problems:
        if reason := prompt_fault(context_length(config), vocabulary, problem):
            left_out.add(problem, reason)
        else:
            kept.append(problem)
    left_out.refuse_most_of(problems, name)
    return kept, left_out


def prompt_fault(limit: int, vocabulary: ModelVocabulary, problem: Problem) -> str:
    """Say why a row of a file cannot be asked, if so. A generated problem is refused instead."""
    if not problem.source:
        _check_prompt(problem, limit, vocabulary)
        return ""
    try:
        fits = len(vocabulary.conversation(problem.turns())) < limit
    except UserError as error:
        return f"because {error}"
    return "" if fits else overflow_reason(limit)


def _check_prompt(problem: Problem, limit: int, vocabulary: ModelVocabulary) -> None:
    try:
        tokens = len(vocabulary.conversation(problem.turns())) + 1
    except UserError as error:
        raise UserError(f"{problem.place()}: {error}") from None
    if tokens > limit:
        raise UserError(
            f"{problem.place()}: needs a context of {tokens} tokens, and the model has {limit}"
        )
