"""The tokens on which a merge measures its moments: the stage's, and the running model's own."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from math import ceil
from random import Random

from forkwise.data.problems import Problem
from forkwise.data.trace import Ids, Trace, length, sampled_spans
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.engine.reasoner import Reasoner
from forkwise.evals.likelihood import tokenized
from forkwise.launch.merging.stage_data import Example, StageData, is_written
from forkwise.models.context import context_length, prompt_fault

FEWEST_TRACES = 16  # of the stage, however long they are
_SAMPLE_LENGTH = 96  # tokens of one text, question or reply: many short ones are the most varied
_ROUNDS = 4  # of sampling, after which a model that keeps ending at once has given what it can
_CHAT_SHARE = 0.25  # of the samples, which are about twice as long as plain text


def stage_traces(stage: Reasoner, data: StageData, tokens: int) -> list[Trace]:
    """Collect about `tokens` tokens of the stage's traces, or else of its own sampled answers."""
    traces: list[Trace] = []
    left = list(data.fitted)
    while left and (len(traces) < FEWEST_TRACES or size(traces) < tokens):
        mean = size(traces) / len(traces) if traces else tokens
        count = max(ceil((tokens - size(traces)) / mean), FEWEST_TRACES - len(traces))
        rows, left = left[:count], left[count:]
        traces += traces_of(stage, rows, data)
    return traces


def traces_of(stage: Reasoner, rows: Sequence[Example], data: StageData) -> list[Trace]:
    """Tokenize the rows that have a text, and have a model answer the others that fit it."""
    limit = context_length(stage.config)
    unanswered = [row for row in rows if isinstance(row, Problem) and not row.text]
    asked = [row.turns() for row in unanswered if not prompt_fault(limit, stage.vocabulary, row)]
    answers = stage.generate_batch(asked, temperature=data.temperature, batch_size=data.batch_size)
    return [*tokenized(stage, [*filter(is_written, rows)]), *(each.trace for each in answers)]


def general_traces(running: Reasoner, tokens: int, batch_size: int, rng: Random) -> list[Trace]:
    """Have a model write about `tokens` tokens from nothing: plain text, and conversations."""
    running, vocabulary = running.using("threads.max_depth=0"), running.vocabulary
    special = {*vocabulary.tokenizer.added_tokens_decoder, *vocabulary.tokenizer.all_special_ids}
    ordinary = [token for token in range(len(vocabulary.tokenizer)) if token not in special]
    complete = partial(running.complete, max_tokens=_SAMPLE_LENGTH, batch_size=batch_size)
    traces: list[Trace] = []
    for _ in range(_ROUNDS):
        if size(traces) > 0.9 * tokens:
            break
        mean = size(traces) / len(traces) if traces else (1 + _CHAT_SHARE) * _SAMPLE_LENGTH
        count = ceil((tokens - size(traces)) / mean)
        opening = _user_opening(vocabulary)
        chats = int(_CHAT_SHARE * count) if opening else 0
        starts = [(*vocabulary.text_start(), token) for token in rng.choices(ordinary, k=count)]
        written = complete([*[opening] * chats, *starts[chats:]])
        prompts = [vocabulary.prompt(text) for text in _texts(written[:chats], vocabulary)]
        prompts = [prompt for prompt in prompts if len(prompt) < context_length(running.config)]
        traces += [*written[chats:], *complete(prompts)]
    return traces


def size(traces: Iterable[Trace]) -> int:
    return sum(len(trace.prompt) + length(trace.root) for trace in traces)


def _user_opening(vocabulary: ModelVocabulary) -> Ids:
    """Return a chat template's tokens before a question, after which a model makes one up."""
    if not vocabulary.tokenizer.chat_template:
        return ()
    pairs = zip(vocabulary.prompt("a"), vocabulary.prompt("?"), strict=False)
    return tuple(token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _texts(traces: Sequence[Trace], vocabulary: ModelVocabulary) -> Iterator[str]:
    for trace in traces:
        ids = [token for span in sampled_spans(trace.root) for token in span.ids]
        if text := vocabulary.decode([t for t in ids if t not in vocabulary.ends]).strip():
            yield text
