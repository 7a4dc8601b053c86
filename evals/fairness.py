"""The settings under which two models can be compared: one token limit, machine and template."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from forkwise.configs.load import override
from forkwise.configs.schema import InferenceConfig, Server
from forkwise.data.problems import Problem
from forkwise.data.template_arguments import known_arguments
from forkwise.engine.reasoner import Reasoner
from forkwise.models.context import check_prompts, context_length
from forkwise.models.load import load_model_config, load_vocabulary
from forkwise.models.metadata import read_metadata

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Fit:
    """One model's settings, and how the problems fit into its context."""

    inference: InferenceConfig
    arguments: set[str]  # the arguments that its chat template takes
    context: int
    room: int  # tokens left for the answer to the shortest prompt
    question_tokens: int


def matched_settings(
    models: Sequence[str | Reasoner], settings: Sequence[str], problems: Sequence[Problem]
) -> list[InferenceConfig]:
    """Return each model's settings, adjusted so that all answer on the terms of the first.

    A problem that is too long for any of them is refused now, and not after the first has answered.
    """
    ours, *theirs = fits = [_fit(model, settings, problems) for model in models]
    cap, room = ours.inference.threads.max_tokens, min(fit.room for fit in fits)
    contexts_differ = any(fit.context != ours.context for fit in theirs)
    if contexts_differ and room < cap and not any("max_tokens" in given for given in settings):
        _log.warning("The smallest context has room for %d tokens, so that is the limit.", room)
        cap = room
    for model, fit in zip(models[1:], theirs, strict=True):
        if fit.question_tokens != ours.question_tokens:
            _log.warning(
                "%s takes %.2f times the tokens for the same text, which the speed-up includes.",
                *(model, fit.question_tokens / max(ours.question_tokens, 1)),
            )
        shared = {k: v for k, v in ours.inference.template.items() if k in fit.arguments}
        fit.inference.template = shared | fit.inference.template
        fit.inference.threads.max_total_tokens = ours.inference.threads.max_total_tokens
        fit.inference.latency = ours.inference.latency
        fit.inference.server = Server()  # the server hosts only the first model
    for fit in fits:
        fit.inference.threads.max_tokens = cap
    return [fit.inference for fit in fits]


def _fit(model: str | Reasoner, settings: Sequence[str], problems: Sequence[Problem]) -> _Fit:
    if isinstance(model, Reasoner):
        name, config, own = model.name, model.config, model.inference
    else:
        name, config, own = model, load_model_config(model), read_metadata(model).inference
    inference = override(own, settings)
    vocabulary, context = load_vocabulary(name, config, inference.template), context_length(config)
    check_prompts(problems, config, vocabulary)
    return _Fit(
        inference,
        known_arguments(str(vocabulary.tokenizer.chat_template)),
        context,
        context - min(len(vocabulary.conversation(problem.turns())) for problem in problems),
        sum(len(vocabulary.encode(problem.question)) for problem in problems),
    )
