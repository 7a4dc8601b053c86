from random import Random

import pytest

from forkwise.bench.calibration import fit
from forkwise.configs.schema import Latency
from forkwise.data.latency import latency
from forkwise.data.markup import Branch, spawn
from forkwise.data.text import parse
from tests.support import vocabulary


@pytest.mark.parametrize("machine", [Latency(2, 3.0, 0.2), Latency(4, 0.0, 0.0)])
def test_the_fit_finds_a_simulated_machines_costs_despite_a_stall(machine):
    rng, timed = Random(0), []
    for _ in range(16):
        sizes = [(rng.randint(1, 30), rng.choice([1, 12])) for _ in range(rng.randint(1, 6))]
        root = parse(spawn([Branch("a", "b" * n, "c" * r) for n, r in sizes]), vocabulary())
        timed.append((root, 0.02 * latency(root, machine) * (1 if timed else 5)))

    found, seconds = fit(timed, machine.workers)
    assert seconds == pytest.approx(0.02, rel=0.05)
    assert found.spawn_cost == pytest.approx(machine.spawn_cost, abs=0.5)
    assert found.prefill_cost == pytest.approx(machine.prefill_cost, abs=0.05)
