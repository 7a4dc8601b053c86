"""Signs that RL has stopped learning when to spawn."""

import logging
from collections import deque
from statistics import fmean

_log = logging.getLogger(__name__)

_STEPS = 20
_MARGIN = 0.02


class SpawnAlarm:
    """Warns once, as soon as nearly all or nearly none of the recent rollouts spawn."""

    def __init__(self, stage: str) -> None:
        self._stage = stage
        self._rates: deque[float] = deque(maxlen=_STEPS)
        self._raised = False

    def observe(self, step: int, spawn_rate: float) -> None:
        self._rates.append(spawn_rate)
        rate = fmean(self._rates)
        if self._raised or len(self._rates) < _STEPS or _MARGIN < rate < 1 - _MARGIN:
            return
        self._raised = True
        _log.warning(
            "%s: the spawn rate has collapsed to %.0f%% by step %d. RL needs an SFT model that is "
            "accurate both with and without threads, and a kl that keeps it trying both.",
            self._stage,
            100 * rate,
            step,
        )
