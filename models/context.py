"""A model's context window, and the problems that fit into it."""

from collections.abc import Iterable, Sequence

from transformers import PreTrainedConfig

from forkwise.data.left_out import LeftOut
from forkwise.data.problems import Problem
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.errors import UserError


def context_length(config: PreTrainedConfig) -> int:
    return int(config.get_text_config().max_position_embeddings)


def check_prompts(
    problems: Iterable[Problem], config: PreTrainedConfig, vocabulary: ModelVocabulary
) -> None:
    """Refuse a problem that the model cannot be asked. Nothing is ever cut to fit."""
    for problem in problems:
        try:
            tokens = len(vocabulary.conversation(problem.turns())) + 1
        except UserError as error:
            raise UserError(f"{problem.place()}: {error}") from None
        if tokens > context_length(config):
            raise UserError(
                f"{problem.place()}: needs a context of {tokens} tokens, "
                f"and the model has {context_length(config)}"
            )


def usable_prompts(
    problems: Sequence[Problem], config: PreTrainedConfig, vocabulary: ModelVocabulary, name: str
) -> tuple[list[Problem], LeftOut]:
    """Split training problems into those that fit the model, and rows of files that do not."""
    check_prompts((problem for problem in problems if not problem.source), config, vocabulary)
    kept, left_out, limit = [], LeftOut(), context_length(config)
    for problem in problems:
        try:
            if not problem.source or len(vocabulary.conversation(problem.turns())) < limit:
                kept.append(problem)
            else:
                left_out.add(problem, f"that overflow the model's context of {limit} tokens")
        except UserError as error:
            left_out.add(problem, f"because {error}")
    left_out.refuse_most_of(problems, name)
    return kept, left_out
