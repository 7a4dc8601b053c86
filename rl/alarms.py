"""Signs that RL is going wrong, raised while the stage runs."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import fmean

import torch

from forkwise.models.precision import compute_dtype
from forkwise.rl.spec import StageSpec

_BFLOAT16_GAP = 1.0  # the limit of logprob_gap where logits have three significant digits
_WINDOW = 20  # steps


@dataclass(frozen=True)
class _Rule:
    """An alarm that is raised when the sum of some metrics, averaged over steps, passes a limit."""

    metrics: tuple[str, ...]
    limit: float
    message: str
    below: bool = False
    single_step: bool = False  # one step can raise it, with no full window


_RULES = {
    "never_spawns": _Rule(
        ("spawn_rate",),
        0.02,
        "the spawn rate has collapsed to {:.0%}. RL needs an SFT model that is accurate both with "
        "and without threads, and a kl that keeps it trying both.",
        below=True,
    ),
    "always_spawns": _Rule(
        ("spawn_rate",),
        0.98,
        "the spawn rate has collapsed to {:.0%}. Unless threads pay on every problem, raise kl, "
        "so that RL keeps trying both.",
    ),
    "malformed": _Rule(
        ("status/malformed", "status/too_wide", "status/too_deep"),
        0.1,
        "{:.0%} of the rollouts are malformed, or fork past a limit. Train SFT for longer, or "
        "lower learning_rate.",
    ),
    "truncated": _Rule(
        ("status/truncated", "status/context_full"),
        0.1,
        "{:.0%} of the rollouts are cut off, by threads.max_tokens, threads.max_total_tokens or "
        "the model's context.",
    ),
    "empty_threads": _Rule(
        ("empty_threads",), 0.1, "{:.0%} of the rollouts have a thread that writes nothing."
    ),
    "duplicate_threads": _Rule(
        ("duplicate_threads",),
        0.1,
        "{:.0%} of the rollouts have siblings that write the same. See reward.token_weight.",
    ),
    "logprob_gap": _Rule(
        ("logprob_gap",),
        1e-3,
        "the trainer's log-probability of a token is {:.1g} away from the sampler's, so the "
        "gradient is not that of the policy that was sampled.",
        single_step=True,
    ),
}


class Alarms:
    """Watches the metrics of one GRPO stage. Each alarm is raised at most once."""

    def __init__(self, spec: StageSpec) -> None:
        self._rules = dict(_RULES)
        threads = spec.threads
        if spec.latency.workers == 1 or threads.max_width == 1 or threads.max_depth == 0:
            del self._rules["never_spawns"]  # threads cannot pay
        if compute_dtype(spec.engine) != torch.float32 or spec.vllm.mode != "none":
            self._rules["logprob_gap"] = replace(_RULES["logprob_gap"], limit=_BFLOAT16_GAP)
        window = min(_WINDOW, spec.stage.steps)
        self._recent: deque[Mapping[str, float]] = deque(maxlen=window)

    def observe(self, metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        """Take a step's metrics, and yield the name and message of each alarm that they raise."""
        self._recent.append(metrics)
        for name, rule in list(self._rules.items()):
            if not rule.single_step and len(self._recent) != self._recent.maxlen:
                continue
            steps = [metrics] if rule.single_step else self._recent
            value = fmean(sum(step[key] for key in rule.metrics) for step in steps)
            if value <= rule.limit if rule.below else value >= rule.limit:
                del self._rules[name]
                yield name, rule.message.format(value)
