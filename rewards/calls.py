"""Calling a user's checker or reward many times: side by side, under a time-out, and again."""

import inspect
import logging
import threading
import time
import traceback
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any, Generic, TypeVar

from forkwise.configs.schema import Reward
from forkwise.errors import UserError
from forkwise.rewards.thread_safety import Watch, is_users
from forkwise.rewards.waiting import Interrupter, TimedOut, on_loop, on_thread, side_by_side

_Result = TypeVar("_Result")
_Result_co = TypeVar("_Result_co", covariant=True)

PAUSES = (1.0, 15.0)  # seconds before the second and the third attempt
# So many in a row end an attempt, unless more calls than that run at a time.
_MAX_TIME_OUTS, _MAX_FAILURES = 4, 256
_WATCHED_CPU_SECONDS = 0.5  # in each batch, since watching slows a function that computes
_SLOW_SECONDS = 5.0  # of waiting one call at a time, after which the user is told why
_MAX_LOAD = 20  # how much a busy machine may slow a function that only computes

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Call(Generic[_Result_co]):
    action: str  # completes "it failed in ..."
    invoke: Callable[[], Any]  # calls the user's function
    read: Callable[[Any], _Result_co]  # checks what that returned, and raises if it is no result


@dataclass(frozen=True)
class Failure:
    message: str
    timed_out: bool = False


class Caller:
    """Runs the calls of one function, and remembers how they can be run.

    An `async` function runs on the event loop. A plain one starts on the caller's thread, and moves
    to threads once it is seen to wait and to do nothing that threads would break.
    """

    def __init__(self, name: str, function: Callable[..., Any], limits: Reward) -> None:
        self.name, self.function, self.limits = name, function, limits
        called = (function, type(function).__call__)
        self.is_async = any(map(inspect.iscoroutinefunction, called))
        self._waits, self._hazard, self._has_answered, self._has_warned = False, "", False, False

    @property
    def width(self) -> int:
        """How many calls run at a time, from what is known of the function so far."""
        overlaps = self.is_async or (self._waits and not self._hazard)
        return self.limits.concurrency if overlaps else 1

    def run(self, calls: Sequence[Call[_Result]], *, strict: bool) -> list[_Result | Failure]:
        """Make the calls, and try again those that fail. Unless `strict`, a few may stay failed."""
        outcomes: dict[int, _Result | Failure] = {}
        self._attempt(calls, list(range(len(calls))), outcomes)
        for attempt, pause in enumerate(PAUSES):
            failed = {i: each for i, each in outcomes.items() if isinstance(each, Failure)}
            if not (strict or 2 * len(failed) > len(calls)):  # the step is not held up for a few
                failed = {i: each for i, each in failed.items() if not (each.timed_out or attempt)}
            if not (again := list(failed)):
                break
            time.sleep(pause if self._has_answered else 0)  # a mistake is reported at once
            Random(attempt).shuffle(again)  # or one bad problem would end each attempt
            self._attempt(calls, again, outcomes)
        return [outcomes[index] for index in range(len(calls))]

    def run_batch(
        self,
        call_for: Callable[[range], Call[list[_Result]]],
        count: int,
        unit: int,
        *,
        strict: bool,
    ) -> list[_Result | Failure]:
        """Make one call for `count` items. If it fails, make one for each `unit` of them."""
        parts = [range(start, start + unit) for start in range(0, count, unit)]
        if len(parts) > 1:
            whole: dict[int, list[_Result] | Failure] = {}
            self._attempt([call_for(range(count))], [0], whole)
            if not isinstance(results := whole[0], Failure):
                return [*results]
            _log.warning("%s. It is called again on parts of the batch.", results.message)
        outcomes = self.run([*map(call_for, parts)], strict=strict)
        return [
            x for each in outcomes for x in ([each] * unit if isinstance(each, Failure) else each)
        ]

    def _attempt(
        self, calls: Sequence[Call[Any]], indices: list[int], outcomes: dict[int, Any]
    ) -> None:
        """Make each of these calls once, but give up on a function that fails again and again."""
        failures, time_outs, untried = 0, 0, set(indices)
        is_main = threading.current_thread() is threading.main_thread()
        with (
            Interrupter(self.limits.timeout) if is_main else nullcontext() as clock,
            closing(self._ended(calls, indices, clock)) as ended,
        ):
            for index, future in ended:
                untried.discard(index)
                outcome = outcomes[index] = self._outcome(calls[index], future)
                if not isinstance(outcome, Failure):
                    failures, time_outs, self._has_answered = 0, 0, True
                    continue
                failures, time_outs = failures + 1, time_outs + outcome.timed_out
                is_long = failures >= _MAX_FAILURES or time_outs >= _MAX_TIME_OUTS
                if is_long and failures >= self.width:
                    outcomes.update(dict.fromkeys(untried, Failure(outcome.message)))
                    return

    def _ended(
        self, calls: Sequence[Call[Any]], indices: list[int], clock: Interrupter | None
    ) -> Generator[tuple[int, Future[Any] | None]]:
        """Yield each call as it ends, with None for one that timed out."""
        left, width, seconds = indices[::-1], self.limits.concurrency, self.limits.timeout
        may_overlap = len(left) > 1 and width > 1 and not (self.is_async or self._hazard)
        watch = Watch(self.function) if may_overlap else None
        began, cpu_began = time.monotonic(), time.process_time()
        while left and not self.is_async:
            if watch and self._waits and not watch.hazard:
                start = partial(self._start_on_thread, calls, watch)
                for index, future in side_by_side(start, left[::-1], width, seconds):
                    watch.check_variables()
                    if not watch.hazard:  # or else it is made again, once all threads have ended
                        left.remove(index)
                        yield index, future
            elif watch and time.process_time() - cpu_began < _WATCHED_CPU_SECONDS:
                index, watched = left.pop(), watch.observing(overlapping=False)
                future = self._alone(partial(self._invoke, calls[index], watched), clock)
                if watch.waits:
                    self._waits = True
                    watch.check_variables()
                yield index, future
            else:
                index = left.pop()
                yield index, self._alone(partial(self._invoke, calls[index], nullcontext()), clock)
            if watch and watch.hazard:
                self._hazard, watch = watch.hazard, None
        if self.is_async:
            yield from side_by_side(lambda i: _start_async(calls[i]), left[::-1], width, seconds)
        elif len(indices) > 1 and self.width < width:
            self._explain(time.monotonic() - began, time.process_time() - cpu_began)

    def _start_on_thread(self, calls: Sequence[Call[Any]], watch: Watch, index: int) -> Future[Any]:
        if watch.hazard:
            return on_thread(lambda: None)
        return on_thread(self._invoke, calls[index], watch.observing(overlapping=True))

    def _alone(self, invoke: Callable[[], Any], clock: Interrupter | None) -> Future[Any] | None:
        """Make one call, on this thread if it is the main one, which alone can be interrupted."""
        if clock is None:
            ((_, ended),) = side_by_side(on_thread, [invoke], 1, self.limits.timeout)
            return ended
        future: Future[Any] = Future()
        try:
            future.set_result(clock.call(invoke))
        except TimedOut:
            return None
        except BaseException as error:
            future.set_exception(error)
        return future

    def _invoke(self, call: Call[Any], watched: AbstractContextManager[None]) -> Any:
        with watched:
            result = call.invoke()
        if not inspect.isawaitable(result):
            return result
        self.is_async = True  # a decorator or a lambda hid that
        future = on_loop(lambda: result)
        try:
            return future.result()
        finally:
            future.cancel()

    def _outcome(self, call: Call[_Result], future: Future[Any] | None) -> _Result | Failure:
        if future is None:
            cause = f"no result within reward.timeout={self.limits.timeout:g} seconds"
            return Failure(f"'{self.name}' failed in {call.action}: {cause}", timed_out=True)
        try:
            return call.read(future.result())
        except (UserError, KeyboardInterrupt):
            raise
        except SystemExit as error:  # sys.exit(0) would end an unfinished run as a success
            raise UserError(describe(self.name, call.action, error)) from error
        except BaseException as error:
            return Failure(describe(self.name, call.action, error))

    def _explain(self, waited: float, computed: float) -> None:
        if waited > _SLOW_SECONDS + _MAX_LOAD * computed and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "'%s' waited %.0f s, one call at a time, because it %s. If its calls can safely "
                "overlap, call it from an async function with asyncio.to_thread.",
                *(self.name, waited, self._hazard or "is not seen to wait on the network"),
            )


def _start_async(call: Call[Any]) -> Future[Any]:
    async def run() -> Any:
        return await result if inspect.isawaitable(result := call.invoke()) else result

    return on_loop(run)


def describe(name: str, action: str, error: BaseException) -> str:
    """Word an exception from the user's code, with the last line of that code that it passed."""
    places = [
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_users(frame.f_globals)
    ]
    cause = f"{type(error).__name__}: {error!s:.500}"
    return f"'{name}' failed in {action}: {cause}{''.join(places[-1:])}"


def check_failures(failures: Sequence[str], asked: int, *, strict: bool = False) -> None:
    """Stop if most of the `asked` scores are missing or, when `strict`, if any is."""
    if len(failures) > (0 if strict else max(asked / 2, 1)):
        raise UserError(
            f"{failures[0]}. {len(failures)} of {asked} responses have no score after several "
            "attempts. Fix the function or its service, or raise reward.timeout, and run again"
        )


def one_for_each(result: Any, count: int) -> list[Any]:
    """Check that a batch's result has one item for each response."""
    items = result.tolist() if hasattr(result, "tolist") else result  # of NumPy or PyTorch
    if not isinstance(items, list | tuple) or len(items) != count:
        raise TypeError(f"it must return a list of {count} results, not {result!r:.60}")
    return list(items)
