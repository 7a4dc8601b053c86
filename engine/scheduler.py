"""Runs episodes: starts children on free workers, decides races, joins, and enforces the limits."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from forkwise.configs.schema import Threads
from forkwise.data.grammar import Draft, Next, Violation
from forkwise.data.trace import End, Ids, Span, Status, Trace
from forkwise.data.vocabulary import Vocabulary
from forkwise.engine.decoder import Decoder, Request


@dataclass(eq=False)
class _Episode:
    number: int
    prompt: Ids
    root: _Thread
    running: set[_Thread] = field(default_factory=set)  # each holds a worker
    waiting: set[_Thread] = field(default_factory=set)  # for a worker
    status: Status | None = None


@dataclass(eq=False)
class _Thread:
    draft: Draft
    seed: int
    parent: _Thread | None = None
    path: tuple[int, ...] = ()  # child indices from the root, which sort in reading order
    context: int | None = None  # none before it starts, and once it is freed
    length: int = 0  # the next position in its context
    clock: int = 0  # sampled tokens on the longest path to here
    children: list[_Thread] = field(default_factory=list)


class Scheduler:
    """With `mask_limits`, the tag of a fork past a limit cannot be sampled. Training leaves it off,
    so that it scores one fixed distribution, and such a fork ends the episode.

    `workers` is for each episode, and is handed out as `data/latency.py` describes.
    """

    def __init__(
        self,
        decoder: Decoder,
        vocabulary: Vocabulary,
        rules: Threads,
        *,
        workers: int | None = None,
        mask_limits: bool,
    ) -> None:
        self._decoder = decoder
        self._vocabulary = vocabulary
        self._rules = rules
        self._workers = workers
        self._mask_limits = mask_limits
        self._stops = vocabulary.ends | vocabulary.tags.keys()
        self._owners: dict[int, tuple[_Episode, _Thread]] = {}  # by context
        self._prompts: dict[Ids, int] = {}  # contexts that later episodes will start from

    def run(
        self,
        prompts: Sequence[Ids],
        at_once: int | None = None,
        progress: Callable[[int, int], None] | None = None,
        seeds: Sequence[int] = (),
    ) -> list[Trace]:
        """One trace for each prompt. Equal prompts are read once.

        At most `at_once` episodes are under way, and the next starts as soon as one has ended.
        An episode's samples follow from its seed, by default its number, whatever runs beside it.
        """
        seeds = seeds or range(len(prompts))
        episodes = [
            _Episode(number, prompt, _Thread(Draft(self._vocabulary, self._rules), seed))
            for number, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True))
        ]
        last_use = {episode.prompt: episode for episode in episodes}
        queue, live = deque(episodes), set[_Episode]()
        while queue or live:
            while queue and len(live) != at_once:
                episode = queue.popleft()
                self._start(episode, last_use[episode.prompt] is episode)
                if episode.status is None:
                    live.add(episode)
            if live and (ended := self._advance()):
                live -= ended
                if progress:
                    progress(len(episodes) - len(queue) - len(live), len(episodes))
        return [
            Trace(e.prompt, e.root.draft.thread(), e.status or Status.COMPLETE) for e in episodes
        ]

    def is_decided(self, parent: Draft) -> bool:
        """Whether a fork is ready for its join."""
        return bool(parent.winner()) or all(child.end for child in parent.children)

    def _start(self, episode: _Episode, last_of_its_prompt: bool) -> None:
        prompt = episode.prompt
        if len(prompt) >= self._decoder.context_length:
            episode.status = Status.CONTEXT_FULL
            return
        if prompt not in self._prompts:
            self._prompts[prompt] = self._decoder.open(prompt)
        self._own(episode, episode.root, self._decoder.fork(self._prompts[prompt]), len(prompt))
        self._submit(episode, episode.root, ())
        if last_of_its_prompt:
            self._decoder.close(self._prompts.pop(prompt))

    def _advance(self) -> set[_Episode]:
        """One step. Returns the episodes that it ended."""
        stopped: dict[_Episode, list[tuple[_Thread, Next | Status]]] = {}
        for context, span in self._decoder.advance():
            episode, thread = self._owners[context]
            stopped.setdefault(episode, []).append((thread, self._record(thread, span)))
        for episode, outcomes in stopped.items():
            self._step(episode, sorted(outcomes, key=lambda entry: entry[0].path))
        return {episode for episode in stopped if episode.status}

    def _record(self, thread: _Thread, span: Span) -> Next | Status:
        thread.length += len(span.ids)
        thread.clock += len(span.ids)
        try:
            return thread.draft.extend(span.ids, span.logprobs)
        except Violation as violation:
            return violation.status

    def _step(self, episode: _Episode, outcomes: list[tuple[_Thread, Next | Status]]) -> None:
        """Act on the threads that stopped in one step. Joins go before anything is resumed."""
        for thread, outcome in outcomes:
            if isinstance(outcome, Status) or (outcome is Next.END and thread is episode.root):
                self._end(episode, outcome if isinstance(outcome, Status) else Status.COMPLETE)
                return
        for thread, outcome in outcomes:
            if outcome is not Next.MORE and thread in episode.running:  # not just cancelled
                episode.running.remove(thread)
                (self._fork if outcome is Next.FORK else self._return)(episode, thread)
        for thread, _ in outcomes:
            if thread in episode.running:
                self._submit(episode, thread, ())
        for thread in sorted(episode.waiting, key=lambda thread: thread.path):
            if episode.status is None and len(episode.running) != self._workers:
                self._resume(episode, thread)

    def _fork(self, episode: _Episode, parent: _Thread) -> None:
        seed, clock = parent.seed, parent.clock
        parent.children = [
            _Thread(draft, hash((seed, clock, index)), parent, (*parent.path, index), clock=clock)
            for index, draft in enumerate(parent.draft.children)
        ]
        episode.waiting.update(parent.children)

    def _return(self, episode: _Episode, child: _Thread) -> None:
        parent = child.parent
        assert parent is not None
        assert parent.context is not None
        if self._rules.join != "cache" or (child.draft.end is End.GAVE_UP and parent.draft.races()):
            self._free(episode, child)
        if not self.is_decided(parent.draft):
            return
        winner = parent.draft.winner()
        for other in parent.children:
            if other.draft.end is None:  # first, so that the fork holds its last tokens
                self._free(episode, other)
            if winner in (None, other.draft):
                parent.clock = max(parent.clock, other.clock)
        for joined in [parent.children[index] for index in parent.draft.join()]:
            if self._rules.join == "cache":
                assert joined.context is not None
                self._decoder.absorb(parent.context, joined.context)
                parent.length = max(parent.length, joined.length)
        for other in parent.children:
            self._free(episode, other)
        parent.children = []
        episode.waiting.add(parent)

    def _resume(self, episode: _Episode, thread: _Thread) -> None:
        episode.waiting.remove(thread)
        if thread.context is None:
            parent = thread.parent
            assert parent is not None
            assert parent.context is not None
            keep = len(episode.prompt) if self._rules.context == "isolated" else None
            context = self._decoder.fork(parent.context, keep)
            self._own(episode, thread, context, keep or parent.length)
        self._submit(episode, thread, thread.draft.inserted)

    def _own(self, episode: _Episode, thread: _Thread, context: int, length: int) -> None:
        thread.context, thread.length = context, length
        self._owners[context] = episode, thread

    def _submit(self, episode: _Episode, thread: _Thread, inserted: Ids) -> None:
        thread.length += len(inserted)
        time_left = self._rules.max_tokens - thread.clock
        room_left = self._decoder.context_length - thread.length
        if time_left <= 0 or room_left <= 0:
            self._end(episode, Status.TRUNCATED if time_left <= 0 else Status.CONTEXT_FULL)
            return
        past = thread.draft.past_limits() if self._mask_limits else []
        banned = tuple(self._vocabulary.ids[tag] for tag in past if tag in self._vocabulary.ids)
        assert thread.context is not None
        most, seed = min(time_left, room_left), hash((thread.seed, thread.clock))
        request = Request(inserted, most, self._stops, banned, episode.number, seed)
        self._decoder.submit(thread.context, request)
        episode.running.add(thread)

    def _end(self, episode: _Episode, status: Status) -> None:
        episode.status = status
        self._free(episode, episode.root)

    def _free(self, episode: _Episode, thread: _Thread) -> None:
        """Stop a thread and its descendants, and keep what they have sampled."""
        for child in thread.children:
            self._free(episode, child)
        episode.running.discard(thread)
        episode.waiting.discard(thread)
        if thread.context is not None:
            del self._owners[thread.context]
            self._record(thread, self._decoder.close(thread.context))
            thread.context = None
