"""Runs episodes: starts children on free workers, decides races, joins, and enforces the limits."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count

from forkwise.configs.schema import MAX_WIDTH, Threads
from forkwise.data.grammar import Next, ThreadBuilder, Violation
from forkwise.data.trace import End, Fork, Ids, Span, Status, Tag, Thread, Trace
from forkwise.data.vocabulary import Vocabulary
from forkwise.engine.decoder import CacheFull, Decoder, Request
from forkwise.engine.episode import Episode, Sampling, ThreadState, TokenBudget
from forkwise.engine.prompts import OpenPrompts

_log = logging.getLogger(__name__)


class Scheduler:
    """Drives a decoder. Each episode has `workers`, handed out as `data/latency.py` describes.

    With `mask_limits`, the tag of a fork past a limit cannot be sampled. Training leaves it off,
    so that it scores one fixed distribution, and such a fork ends the episode.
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
        self._owners: dict[int, tuple[Episode, ThreadState]] = {}  # by context
        self._prompts = OpenPrompts(decoder)
        self._numbers = count()

    def run(
        self, prompts: Sequence[Ids], at_once: int | None = None, seeds: Sequence[int] = ()
    ) -> list[Trace]:
        """Generate one trace for each prompt. An episode's seed is by default its number."""
        pairs = zip(prompts, seeds or range(len(prompts)), strict=True)
        episodes = [self.prepare(prompt, Sampling(seed)) for prompt, seed in pairs]
        for _ in self.steps(episodes, at_once):
            pass
        return [episode.trace() for episode in episodes]

    def prepare(self, prompt: Ids, sampling: Sampling) -> Episode:
        """Create an episode. Its samples follow from its seed, whatever else is in the batch."""
        budget = TokenBudget(self._rules.token_budget())
        root = ThreadState(ThreadBuilder(self._vocabulary, self._rules), sampling.seed, budget)
        return Episode(next(self._numbers), prompt, sampling, root)

    def steps(
        self, episodes: Iterable[Episode], at_once: int | None = None
    ) -> Iterator[list[Episode]]:
        """Run episodes, yielding after each step those that it ended.

        At most `at_once` episodes are under way, and the next starts as soon as one has ended.
        """
        queue, live = deque(episodes), set[Episode]()
        last_use = {episode.prompt: episode.number for episode in queue}
        while queue or live:
            ended: set[Episode] = set()
            while queue and len(live) != at_once:
                episode = queue.popleft()
                self.start(episode, keep_prompt=last_use[episode.prompt] != episode.number)
                (ended if episode.status else live).add(episode)
            if live:
                ended |= self.advance()
                live -= ended
            if not (queue or live):
                self._prompts.close()
            yield sorted(ended, key=lambda episode: episode.number)

    def start(self, episode: Episode, *, keep_prompt: bool = False) -> None:
        """Start an episode. Recent prompts stay open until `steps` ends, or until `cancel_all`."""
        prompt, root = episode.prompt, episode.root
        episode.start_time = time.perf_counter()
        if len(prompt) >= self._decoder.context_length:
            episode.status = Status.CONTEXT_FULL
            return
        context = self._prompts.fork(prompt, needed_again=keep_prompt)
        self._attach(episode, root, context, len(prompt))
        fixed = episode.sampling.fixed
        opening = tuple(self._vocabulary.ids[tag] for tag in (fixed.tag, Tag.TASK)) if fixed else ()
        for token in opening:  # they count as sampled, since the model would have had to
            root.builder.extend((token,))
            root.clock += 1
        self._submit(episode, root, opening)
        self._check_budget(episode)

    def advance(self) -> set[Episode]:
        """Run one decoding step, and return the episodes that it ended."""
        try:
            ended = self._decoder.advance()
        except CacheFull as full:
            _log.warning("%s", full)
            (episode,) = {e for e, _ in self._owners.values() if e.number == full.episode}
            self._end(episode, Status.CONTEXT_FULL)
            return {episode}
        stopped: dict[Episode, list[tuple[ThreadState, Next | Status]]] = {}
        for context, span in ended:
            episode, thread = self._owners[context]
            thread.budget.spend(thread.submitted + len(span.ids), len(episode.running))
            stopped.setdefault(episode, []).append((thread, self._record(thread, span)))
        for episode, outcomes in stopped.items():
            self._step(episode, sorted(outcomes, key=lambda entry: entry[0].path))
        return {episode for episode in stopped if episode.status}

    def cancel(self, episode: Episode) -> None:
        self._end(episode, episode.status or Status.TRUNCATED)

    def cancel_all(self) -> None:
        for episode in {episode for episode, _ in self._owners.values()}:
            self.cancel(episode)
        self._prompts.close()

    def threads(self) -> int:
        """Count the threads that hold a decoder context."""
        return len(self._owners)

    def so_far(self, thread: ThreadState) -> Thread:
        """Return a thread's tree so far, with the tokens that the decoder has yet to hand over."""
        parts = (written := thread.builder.thread()).parts
        if thread.children and isinstance(fork := parts[-1], Fork):
            parts = (*parts[:-1], replace(fork, children=tuple(map(self.so_far, thread.children))))
        elif thread.context is not None:
            pending = thread.paid_for(self._decoder.peek(thread.context))
            if pending.ids and (inserted := thread.builder.inserted):
                parts = (*parts, Span(inserted, sampled=False))
            elif parts and isinstance(last := parts[-1], Span):  # a character may lie across both
                parts, pending = parts[:-1], Span(last.ids + pending.ids, sampled=True)
            parts = (*parts, pending) if pending.ids else parts
        return Thread(parts, written.end)

    def is_decided(self, parent: ThreadBuilder) -> bool:
        """Say whether a fork is ready for its join."""
        return bool(parent.winner()) or all(child.end for child in parent.children)

    def _record(self, thread: ThreadState, span: Span) -> Next | Status:
        paid = thread.paid_for(span)
        thread.length += len(paid.ids)
        thread.clock += len(paid.ids)
        try:
            outcome = thread.builder.extend(paid.ids, paid.logprobs)
            return outcome if paid is span else Status.TRUNCATED
        except Violation as violation:
            return violation.status

    def _step(self, episode: Episode, outcomes: list[tuple[ThreadState, Next | Status]]) -> None:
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
        self._check_budget(episode)

    def _check_budget(self, episode: Episode) -> None:
        if episode.status is None and not episode.root.budget.reserve(len(episode.running)):
            self._end(episode, Status.TRUNCATED)

    def _fork(self, episode: Episode, parent: ThreadState) -> None:
        seed, clock, path, budget = parent.seed, parent.clock, parent.path, parent.budget
        parent.children = [
            ThreadState(
                builder, hash((seed, clock, index)), budget, parent, (*path, index), clock=clock
            )
            for index, builder in enumerate(parent.builder.children)
        ]
        episode.waiting.update(parent.children)

    def _return(self, episode: Episode, child: ThreadState) -> None:
        parent = child.parent
        assert parent is not None
        assert parent.context is not None
        left_race = child.builder.end is End.GAVE_UP and parent.builder.races()
        if self._rules.join != "cache" or left_race:
            self._free(episode, child)
        if not self.is_decided(parent.builder):
            return
        winner = parent.builder.winner()
        for other in parent.children:
            if other.builder.end is None:  # first, so that the fork holds its last tokens
                self._free(episode, other)
            if winner in (None, other.builder):
                parent.clock = max(parent.clock, other.clock)
        for joined in [parent.children[index] for index in parent.builder.join()]:
            if self._rules.join == "cache":
                assert joined.context is not None
                self._decoder.absorb(parent.context, joined.context)
                parent.length = max(parent.length, joined.length)
        for other in parent.children:
            self._free(episode, other)
        parent.children = []
        episode.waiting.add(parent)

    def _resume(self, episode: Episode, thread: ThreadState) -> None:
        episode.waiting.remove(thread)
        if thread.context is None:
            parent = thread.parent
            assert parent is not None
            assert parent.context is not None
            keep = len(episode.prompt) if self._rules.context == "isolated" else None
            context = self._decoder.fork(parent.context, keep)
            self._attach(episode, thread, context, keep or parent.length)
        self._submit(episode, thread, thread.builder.inserted)

    def _attach(self, episode: Episode, thread: ThreadState, context: int, length: int) -> None:
        thread.context, thread.length = context, length
        self._owners[context] = episode, thread

    def _submit(self, episode: Episode, thread: ThreadState, inserted: Ids) -> None:
        thread.length += len(inserted)
        sampling = episode.sampling
        time_left = min(self._rules.max_tokens, sampling.max_tokens) - thread.clock
        room_left = self._decoder.context_length - thread.length
        if time_left <= 0 or room_left <= 0:
            self._end(episode, Status.TRUNCATED if time_left <= 0 else Status.CONTEXT_FULL)
            return
        tags = thread.builder.past_limits() if self._mask_limits else []  # to ban
        if sampling.fixed and (thread.builder.open_tasks() or MAX_WIDTH) < sampling.fixed.width:
            tags += [Tag.END_SPAWN, Tag.END_RACE]
        banned = tuple(self._vocabulary.ids[tag] for tag in tags if tag in self._vocabulary.ids)
        assert thread.context is not None
        thread.budget.left -= len(inserted)
        thread.submitted = thread.budget.step
        share = thread.budget.left // len(episode.running | episode.waiting | {thread})
        limit, seed = min(time_left, room_left, max(share, 1)), hash((thread.seed, thread.clock))
        settings = sampling.temperature, sampling.top_p, sampling.top_k
        request = Request(inserted, limit, self._stops, banned, episode.number, seed, *settings)
        self._decoder.submit(thread.context, request)
        episode.running.add(thread)

    def _end(self, episode: Episode, status: Status) -> None:
        episode.status, episode.seconds = status, time.perf_counter() - episode.start_time
        self._free(episode, episode.root)

    def _free(self, episode: Episode, thread: ThreadState) -> None:
        """Stop a thread and its descendants, and keep what they have sampled."""
        for child in thread.children:
            self._free(episode, child)
        episode.running.discard(thread)
        episode.waiting.discard(thread)
        if thread.context is not None:
            del self._owners[thread.context]
            self._record(thread, self._decoder.close(thread.context))
            thread.context = None
