import pytest

from forkwise.configs.load import load_config
from forkwise.configs.sampling import (
    EvalSampling,
    benchmark_sampling,
    describe_sampling,
    sampling_of,
)
from forkwise.configs.schema import Eval


@pytest.mark.parametrize(
    ("given", "described"),
    [
        ({}, "greedy"),
        ({"samples": 4}, "temperature 1"),
        ({"top_k": 20}, "temperature 1, top-k 20"),
        ({"temperature": 0.6, "top_p": 0.95}, "temperature 0.6, top-p 0.95"),
    ],
)
def test_decoding_is_greedy_until_a_setting_asks_for_samples(given, described):
    stored = sampling_of(Eval(**given)).stored()
    assert (describe_sampling(stored), bool(stored)) == (described, bool(given))


def test_a_benchmark_takes_from_eval_what_it_does_not_set():
    settings = ["eval.top_p=0.9", "eval.top_k=20", "benchmarks.a={samples: 32, top_k: 0}"]
    assert benchmark_sampling(load_config("smoke", settings), "a") == EvalSampling(32, 1, 0.9, 0)
