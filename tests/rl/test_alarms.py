from collections import defaultdict

import pytest

from forkwise.configs.load import load_config
from forkwise.rl.alarms import Alarms
from forkwise.rl.spec import StageSpec


def raised(later, *settings):
    """The step of each alarm, when the metrics change after 10 healthy steps."""
    alarms = Alarms(StageSpec.of(load_config("quickstart", settings), "grpo", None, None))
    steps = [defaultdict(float, {"spawn_rate": 0.5, **row}) for row in [{}] * 10 + [later] * 50]
    return [(name, n) for n, row in enumerate(steps, 1) for name, _ in alarms.observe(row)]


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ({"spawn_rate": 0.1, "status/malformed": 0.05, "logprob_gap": 5e-5}, []),
        ({"spawn_rate": 0}, [("never_spawns", 30)]),
        ({"spawn_rate": 1}, [("always_spawns", 30)]),
        ({"status/malformed": 0.06, "status/too_deep": 0.06}, [("malformed", 27)]),
        ({"status/truncated": 0.2, "status/context_full": 0.2}, [("truncated", 20)]),
        ({"empty_threads": 0.5}, [("empty_threads", 20)]),
        ({"duplicate_threads": 0.5}, [("duplicate_threads", 20)]),
        ({"logprob_gap": 0.002}, [("logprob_gap", 11)]),
    ],
)
def test_each_alarm_is_raised_once_while_the_stage_runs(later, expected):
    assert raised(later) == expected


@pytest.mark.parametrize("setting", ["latency.workers=1", "threads.max_width=1"])
def test_never_spawning_is_right_where_threads_cannot_pay(setting):
    assert raised({"spawn_rate": 0}, setting) == []
