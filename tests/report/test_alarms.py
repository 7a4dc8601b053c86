import pytest

from forkwise.report.alarms import SpawnAlarm


@pytest.mark.parametrize(("later", "warnings"), [(0.0, 1), (1.0, 1), (0.1, 0)])
def test_a_collapse_is_reported_once_while_the_stage_runs(caplog, later, warnings):
    alarm = SpawnAlarm("grpo")
    for step, rate in enumerate([0.5] * 10 + [later] * 50, 1):
        alarm.observe(step, rate)
    assert len(caplog.records) == caplog.text.count("by step 30") == warnings
