"""Decoding against a llama.cpp that was compiled for this processor, at its best settings."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise, product
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from forkwise.bench import answer, llama, threads
from forkwise.bench.limits import Limits, probes
from forkwise.bench.replay import ForcedDecoder
from forkwise.bench.subject import Subject
from forkwise.bench.timing import Result, Side, check_same, clock, result, run_in_turn
from forkwise.bench.workload import Call, calls
from forkwise.data.trace import Span, Thread, Trace
from forkwise.errors import UserError
from forkwise.models.gguf import write_gguf
from forkwise.models.logprobs import policy

WIDTHS = (1, 4, 8, 16)
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_QUANTIZED = "q8_0"
_TRIAL_STEPS = 6
_THREAD_ROOM, _ANSWER_ROOM = 128, 512  # tokens in a sequence, beyond the prompt
# Relative errors. llama.cpp may keep its KV cache in float16, and rounds inputs as it does weights.
_TOLERANCES = {"float32": 1e-2, "bfloat16": 0.1, _QUANTIZED: 0.2}


def measure(subject: Subject) -> Result:
    """Time a forked answer against llama.cpp's sequence. The details compare every width."""
    if torch.cuda.is_available():
        raise UserError("the benchmark 'peer' runs on a CPU: set CUDA_VISIBLE_DEVICES to nothing")
    llama.check_build()
    forks, answers = threads.spawns(subject, WIDTHS), answer.trees(subject)
    prompt = Trace(forks[1].prompt, Thread((Span((subject.vocabulary.end,), sampled=True),)))
    models = {name: subject.ours(dtype) for name, dtype in DTYPES.items()}
    sides: dict[str, Side] = probes(torch.float32)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as resources:
        files = {name: Path(scratch, f"{name}.gguf") for name in (*DTYPES, _QUANTIZED)}
        for name, model in models.items():
            write_gguf(model, subject.vocabulary, files[name], ids_only=True)
        llama.quantize(files["float32"], files[_QUANTIZED])
        for name, file in files.items():
            peer = _Peer(subject, file, resources)
            if name in models:
                new = partial(ForcedDecoder, models[name], subject.vocabulary, 1.0, subject.engine)
                cold, warm = new(), new()
                warm.open(prompt.prompt)  # so that it is read only once, as llama.cpp's is
            rates = peer.threads({width: threads.children(tree) for width, tree in forks.items()})
            for width, tree in forks.items():
                if name in models:
                    sides[f"forkwise_{name}_{width}"] = partial(threads.ours, warm, subject, tree)
                sides[f"llama_{name}_{width}"] = rates[width]
            if name in models:
                sides[f"forkwise_prompt_{name}"] = partial(answer.ours, cold, subject, prompt)
                sides[f"llama_prompt_{name}"] = peer.prompt(*calls([prompt]))
                forked = partial(answer.ours, cold, subject, answers["forked"])
                sides[f"forkwise_answer_{name}"] = forked
                sides[f"llama_answer_{name}"] = peer.answer(*calls([answers["sequence"]]))
                expected = answer.ours(cold, subject, answers["sequence"])[1]
                peer_logprobs = sides[f"llama_answer_{name}"]()[1]
                check_same(expected, peer_logprobs, DTYPES[name], _TOLERANCES[name])
        measured, computed = run_in_turn(subject, sides)
    for name, width in product(files, WIDTHS):
        ours = computed[f"forkwise_{name if name in DTYPES else 'float32'}_{width}"]
        check_same(ours, computed[f"llama_{name}_{width}"], torch.float32, _TOLERANCES[name])

    medians = {name: median(values) for name, values in measured.items()}
    limits = Limits(medians.pop("bandwidth"), medians.pop("matmul"))
    details = _ratios(medians) | medians | limits.details()
    for (name, model), width in product(models.items(), WIDTHS):
        allowed = limits.tokens_a_second(model, width)
        details[f"share_of_limit_{name}_{width}"] = medians[f"forkwise_{name}_{width}"] / allowed
    own, peers = measured["forkwise_answer_float32"], measured["llama_answer_float32"]
    return result(own, peers, "seconds", costs=True, **details)


def _ratios(medians: dict[str, float]) -> dict[str, float]:
    """Compare the sides. Widths are in tokens a second, and prompts and answers in seconds."""
    ratios = {
        f"ratio_{name}_{n}": medians[f"forkwise_{name}_{n}"] / medians[f"llama_{name}_{n}"]
        for name, n in product(DTYPES, WIDTHS)
    }
    for work, name in product(("prompt", "answer"), DTYPES):
        sooner = medians[f"llama_{work}_{name}"] / medians[f"forkwise_{work}_{name}"]
        ratios[f"speed_up_{work}_{name}"] = sooner
    ratios["four_threads_over_one_stream"] = (
        medians["forkwise_float32_4"] / medians["llama_float32_1"]
    )
    return ratios


class _Peer:
    """llama.cpp on one file. Each side that it builds has the settings that suit its work best."""

    def __init__(self, subject: Subject, weights: Path, resources: ExitStack) -> None:
        self._subject, self._resources = subject, resources
        self._model = llama.load(weights, resources)

    def threads(self, spawns: Mapping[int, Sequence[Call]]) -> dict[int, Side]:
        """Build a side for each width, which returns its threads' tokens a second."""
        best: dict[int, tuple[float, llama.Session]] = {}
        opened = []
        for settings in llama.SETTINGS:
            opened.append(session := self._session(settings, max(spawns), _THREAD_ROOM))
            for width, children in spawns.items():
                seconds = _step_seconds(children, session)
                if width not in best or seconds < best[width][0]:
                    best[width] = seconds, session
            for beaten in set(opened) - {winner for _, winner in best.values()}:
                beaten.close()  # its KV cache can take gigabytes
        return {n: partial(self._rate, winner, spawns[n]) for n, (_, winner) in best.items()}

    def prompt(self, call: Call) -> Side:
        """Build a side that returns the seconds until the first token."""
        sides = [partial(self._whole, session, call) for session in self._single]
        return min(sides, key=lambda side: side()[0])

    def answer(self, call: Call) -> Side:
        """Build a side that returns the seconds of a whole answer, with its prompt."""
        return partial(self._whole, min(self._single, key=partial(_step_seconds, [call])), call)

    @cached_property
    def _single(self) -> list[llama.Session]:
        return [self._session(s, 1, _ANSWER_ROOM) for s in llama.SETTINGS if s.unified_cache]

    def _session(self, settings: llama.Settings, sequences: int, room: int) -> llama.Session:
        session = llama.Session(self._model, settings, sequences, self._subject.prompt_tokens, room)
        self._resources.callback(session.close)
        return session

    def _rate(self, session: llama.Session, children: Sequence[Call]) -> tuple[float, Tensor]:
        logits, steps = session.generate(children)
        return len(children) * threads.step_rate(steps), self._logprobs(logits, children[-1])

    def _whole(self, session: llama.Session, call: Call) -> tuple[float, Tensor]:
        session.clear()
        start = clock()
        logits, steps = session.generate([call])
        return steps[-1] - start, self._logprobs(logits, call)

    def _logprobs(self, logits: Tensor, call: Call) -> Tensor:
        tokens = torch.tensor(call.sampled)[:, None]
        return policy(logits, self._subject.vocabulary, 1.0).gather(1, tokens)[:, 0]


def _step_seconds(children: Sequence[Call], session: llama.Session) -> float:
    """Time the fastest of a few steps, since noise only ever adds time."""
    _, steps = session.generate([replace(c, sampled=c.sampled[:_TRIAL_STEPS]) for c in children])
    return min(later - earlier for earlier, later in pairwise(steps))
