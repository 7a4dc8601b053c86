"""The traces that are timed, and the requests that a stock engine would get for them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

from forkwise.bench.replay import ForcedDecoder, Script
from forkwise.bench.subject import Subject
from forkwise.configs.schema import MAX_WIDTH, Threads
from forkwise.data.markup import Branch, spawn
from forkwise.data.text import parse
from forkwise.data.trace import Fork, Ids, Status, Thread, Trace
from forkwise.engine.scheduler import Scheduler
from forkwise.errors import UserError

GROUP = 8
RULES = Threads(max_width=MAX_WIDTH, max_tokens=2**20)

_PROMPTS = 4
_WIDTHS = (0, 0, 2, 2, 3, 4)


@dataclass(frozen=True)
class Call:
    """One sampled span, with all that it sees. Calls of one wave can be made at the same time."""

    context: Ids
    sampled: Ids
    wave: int


def forked(
    subject: Subject, rng: Random, lead: int, threads: Sequence[int], tail: int, result: int = 3
) -> str:
    """Write a response with this many plain tokens before a spawn, in each thread, and after it."""
    branches = [
        Branch(subject.text(2, rng), subject.text(tokens, rng), subject.text(result, rng))
        for tokens in threads
    ]
    middle = spawn(branches) if branches else " "
    return subject.text(lead, rng) + middle + subject.text(tail, rng)


def trace(subject: Subject, question: str, text: str) -> Trace:
    return Trace(subject.vocabulary.prompt(question), parse(text, subject.vocabulary))


def rollouts(subject: Subject) -> list[Trace]:
    """Make groups of traces. A third are sequential; others have 2 to 4 threads of 20-60 tokens."""
    rng, traces = Random(0), []
    for _ in range(_PROMPTS):
        question = subject.text(subject.prompt_tokens, rng)
        for _ in range(GROUP):
            threads = [rng.randint(20, 60) for _ in range(rng.choice(_WIDTHS))]
            lead = rng.randint(5, 20) if threads else rng.randint(40, 100)
            text = forked(subject, rng, lead, threads, rng.randint(5, 20))
            traces.append(trace(subject, question, text))
    return traces


def decode(
    decoder: ForcedDecoder,
    subject: Subject,
    traces: Sequence[Trace],
    rules: Threads = RULES,
    workers: int | None = None,
) -> list[Trace]:
    decoder.follow(Script.of(trace.root) for trace in traces)
    scheduler = Scheduler(decoder, subject.vocabulary, rules, workers=workers, mask_limits=False)
    done = scheduler.run([trace.prompt for trace in traces])
    if any(trace.status is not Status.COMPLETE for trace in done):
        raise UserError(f"the model's context of {decoder.context_length} tokens is too short")
    return done


def calls(traces: Sequence[Trace]) -> list[Call]:
    """List the sampled spans of traces that are one fork deep as calls, in reading order."""
    return [call for trace in traces for call in _calls(trace.root, trace.prompt, 0)]


def _calls(thread: Thread, context: Ids, wave: int) -> Iterator[Call]:
    for part in thread.parts:
        if isinstance(part, Fork):
            for child in part.children:
                yield from _calls(child, context, wave + 1)
            wave += 2
            continue
        if part.sampled:
            yield Call(context, part.ids, wave)
        context += part.ids
