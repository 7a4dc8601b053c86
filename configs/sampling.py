"""How the answers of an evaluation are sampled."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from forkwise.configs.schema import Config, Eval
from forkwise.errors import UserError

_MIN_TEMPERATURE = 1e-6  # the engine's own, which a run would only meet after training


@dataclass(frozen=True)
class EvalSampling:
    """The keywords of `evals.evaluate.evaluate` that decide its answers."""

    samples: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0

    def stored(self) -> dict[str, Any]:
        """The fields that are stored beside a score. A greedy one has none."""
        decoding = asdict(self)
        return (
            {"samples": decoding.pop("samples"), "sampling": decoding} if self.temperature else {}
        )


def sampling_of(settings: Eval, prefix: str = "eval.") -> EvalSampling:
    """Settle the temperature: unless given, it is 1 for several samples or a filter, and else 0."""
    asked = {"samples": settings.samples > 1, "top_p": settings.top_p < 1, "top_k": settings.top_k}
    needs_sampling = [key for key, is_set in asked.items() if is_set]
    temperature = bool(needs_sampling) if settings.temperature is None else settings.temperature
    if 0 < temperature < _MIN_TEMPERATURE:
        raise UserError(f"{prefix}temperature must be 0, or {_MIN_TEMPERATURE} or more")
    if needs_sampling and not temperature:
        key = needs_sampling[0]
        raise UserError(
            f"{prefix}{key} is {getattr(settings, key)}, but a temperature of 0 always gives the "
            "same answer. Raise the temperature, or leave one of the two out."
        )
    return EvalSampling(settings.samples, float(temperature), float(settings.top_p), settings.top_k)


def benchmark_sampling(config: Config, label: str) -> EvalSampling:
    """The sampling of a run's benchmark, which takes from `eval` whatever it does not set."""
    own = {key: getattr(config.benchmarks[label], key) for key in asdict(EvalSampling())}
    given = {key: value for key, value in own.items() if value is not None}
    return sampling_of(replace(config.eval, **given), f"benchmarks.{label}.")


def describe_sampling(score: Mapping[str, Any]) -> str:
    """Say how a stored score's answers were sampled, as in "temperature 0.6, top-p 0.95"."""
    sampling = EvalSampling(**score.get("sampling", {}))
    parts = [f"temperature {sampling.temperature:g}" if sampling.temperature else "greedy"]
    parts += [f"top-p {sampling.top_p:g}"] * (sampling.top_p < 1)
    return ", ".join(parts + [f"top-k {sampling.top_k}"] * (sampling.top_k > 0))
