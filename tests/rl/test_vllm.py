"""TRL's own client and weight sync, against a mock of vLLM."""

import pytest

from tests.rl import mock_vllm
from tests.rl.conftest import job_in
from tests.rl.ranks import measured_rank, on_ranks

pytestmark = pytest.mark.slow


def with_mock(rank, job):
    mock_vllm.install(job.out.with_name("wire"))
    measured_rank(rank, job)


@pytest.mark.parametrize(
    "settings",
    [
        "vllm.mode=colocate lora.rank=4",
        "vllm.mode=colocate launch.ranks=2 sharding.tensor=2",
        "vllm.mode=server vllm.url={} launch.ranks=2 sharding.zero=3",
    ],
)
def test_the_sampler_follows_the_weights_and_the_trainers_policy(taught, tmp_path, settings):
    server = mock_vllm.serve(taught, tmp_path / "wire")
    try:
        settings = settings.format(f"http://127.0.0.1:{server.server_port}").split()
        job = job_in(tmp_path, taught, "grpo", *settings, "stages.grpo.temperature=1.2")
        rows, _ = on_ranks(job, with_mock)
    finally:
        server.shutdown()
        server.server_close()

    assert max(row["spawn_rate"] for row in rows) > 0
    assert rows[-1]["kl"] > 1e-4  # so stale weights would show in the gap
    assert max(row["logprob_gap"] for row in rows) < 1e-4
