"""Runs episodes: starts children at a fork, joins them, and enforces the limits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from forkwise.configs.schema import Threads
from forkwise.data.grammar import Draft, Next, Violation
from forkwise.data.trace import Ids, Span, Status, Trace
from forkwise.data.vocabulary import Vocabulary
from forkwise.engine.decoder import Decoder, Request


@dataclass(eq=False)
class _Episode:
    prompt: Ids
    root: Draft
    live: list[_Thread] = field(default_factory=list)
    status: Status | None = None


@dataclass(eq=False)
class _Thread:
    episode: _Episode
    draft: Draft
    context: int
    length: int  # tokens in its context
    clock: int = 0  # sampled tokens on the longest path to here
    parent: _Thread | None = None
    waiting_for: int = 0


def run_episodes(
    decoder: Decoder,
    vocabulary: Vocabulary,
    prompts: Sequence[Ids],
    limits: Threads,
    *,
    mask_limits: bool,
) -> list[Trace]:
    """One trace for each prompt, all decoded together. Equal prompts are read once.

    With `mask_limits`, the tag of a fork past a limit cannot be sampled. Training leaves it off,
    so that it scores one fixed distribution, and such a fork ends the episode.
    """
    return _Scheduler(decoder, vocabulary, limits, mask_limits).run(prompts)


class _Scheduler:
    def __init__(
        self, decoder: Decoder, vocabulary: Vocabulary, limits: Threads, mask_limits: bool
    ) -> None:
        self._decoder = decoder
        self._vocabulary = vocabulary
        self._limits = limits
        self._mask_limits = mask_limits and bool(vocabulary.ids)
        self._stops = vocabulary.ends | vocabulary.tags.keys()
        self._threads: dict[int, _Thread] = {}

    def run(self, prompts: Sequence[Ids]) -> list[Trace]:
        episodes = [_Episode(p, Draft(self._vocabulary, self._limits.max_width)) for p in prompts]
        self._start(episodes)
        while self._threads:
            # All spans go in before any is acted on: one may end the episode of another.
            ended = [(self._threads[context], span) for context, span in self._decoder.advance()]
            for thread, outcome in [(thread, self._record(thread, span)) for thread, span in ended]:
                if thread.episode.status is None:
                    self._act(thread, outcome)
        return [Trace(e.prompt, e.root.thread(), e.status or Status.COMPLETE) for e in episodes]

    def _start(self, episodes: Sequence[_Episode]) -> None:
        shared: dict[Ids, int] = {}
        for episode in episodes:
            prompt = episode.prompt
            if len(prompt) >= self._decoder.context_length:
                episode.status = Status.CONTEXT_FULL
                continue
            if prompt not in shared:
                shared[prompt] = self._decoder.open(prompt[:-1])
            # Each episode reads the prompt's last token itself, to get logits of its own.
            context = self._decoder.fork(shared[prompt])
            root = self._add(_Thread(episode, episode.root, context, len(prompt) - 1))
            self._submit(root, prompt[-1:])
        for context in shared.values():
            self._decoder.close(context)

    def _record(self, thread: _Thread, span: Span) -> Next | Status:
        thread.length += len(span.ids)
        thread.clock += len(span.ids)
        try:
            return thread.draft.extend(span.ids, span.logprobs)
        except Violation as violation:
            return violation.status

    def _act(self, thread: _Thread, outcome: Next | Status) -> None:
        if isinstance(outcome, Status):
            self._end(thread.episode, outcome)
        elif outcome is Next.MORE:
            self._submit(thread, ())
        elif outcome is Next.FORK:
            self._fork(thread)
        elif thread.parent is None:
            self._end(thread.episode, Status.COMPLETE)
        else:
            self._return(thread, thread.parent)

    def _fork(self, parent: _Thread) -> None:
        parent.waiting_for = len(parent.draft.children)
        for draft in parent.draft.children:
            if parent.episode.status is None:
                context = self._decoder.fork(parent.context)
                child = _Thread(parent.episode, draft, context, parent.length, parent.clock, parent)
                self._submit(self._add(child), draft.inserted)

    def _return(self, child: _Thread, parent: _Thread) -> None:
        self._remove(child)
        parent.clock = max(parent.clock, child.clock)
        parent.waiting_for -= 1
        if not parent.waiting_for:
            parent.draft.join()
            self._submit(parent, parent.draft.inserted)

    def _submit(self, thread: _Thread, inserted: Ids) -> None:
        thread.length += len(inserted)
        time_left = self._limits.max_tokens - thread.clock
        room_left = self._decoder.context_length - thread.length
        if time_left <= 0 or room_left <= 0:
            self._end(thread.episode, Status.TRUNCATED if time_left <= 0 else Status.CONTEXT_FULL)
            return
        past = thread.draft.past_limits() if self._mask_limits else []
        banned = tuple(self._vocabulary.ids[tag] for tag in past)
        request = Request(inserted, min(time_left, room_left), self._stops, banned)
        self._decoder.submit(thread.context, request)

    def _end(self, episode: _Episode, status: Status) -> None:
        episode.status = status
        for thread in list(episode.live):
            self._record(thread, self._remove(thread))

    def _add(self, thread: _Thread) -> _Thread:
        self._threads[thread.context] = thread
        thread.episode.live.append(thread)
        return thread

    def _remove(self, thread: _Thread) -> Span:
        del self._threads[thread.context]
        thread.episode.live.remove(thread)
        return self._decoder.close(thread.context)
