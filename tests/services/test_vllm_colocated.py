"""A run with one real vLLM engine in each of two ranks, on a model with a tied head."""

import subprocess
import sys

import pytest

from forkwise import Reasoner
from tests.commands import call, read_rows
from tests.services import vllm_peer as peer

pytestmark = pytest.mark.services


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colocated")
    recipe = peer.write_recipe(
        folder / "run",
        peer.teach(peer.write_base(folder / "base", tie_word_embeddings=True)),
        stages={
            "sft": {"kind": "sft", "steps": 2, "learning_rate": 1e-4, "eval_every": 2},
            "grpo": peer.GRPO | {"temperature": 1.2, "eval_every": 3},
        },
        eval=peer.COMMON["eval"] | {"validation": 15},
        launch={"ranks": 2},
        sharding={"zero": 3},
        vllm={"mode": "colocate"},
    )
    peer.assert_ends_cleanly(peer.start_run(recipe, peer.with_vllm()))
    return recipe


def test_grpo_samples_from_the_policy_of_each_step(recipe):
    peer.assert_follows_the_policy(recipe.with_name("run"))


def test_evaluation_gives_the_local_engines_rollouts(recipe):
    peer.assert_local_rollouts(recipe.with_name("run"), "grpo")


@pytest.mark.parametrize(("stage", "step"), [("sft", 2), ("grpo", 6)])
def test_validation_gives_the_local_engines_answers(recipe, stage, step):
    folder = recipe.with_name("run") / "stages" / stage
    rows = read_rows(folder / "samples" / f"validation-{step}.jsonl")
    local = Reasoner(folder / "model").generate_batch([row["question"] for row in rows])
    assert len(rows) == 15
    assert [row["ids"] for row in rows] == [response.tree for response in local]


def test_the_finished_run_needs_no_vllm(recipe):
    assert subprocess.run([sys.executable, "-c", "import vllm"], capture_output=True).returncode
    assert call("run", recipe) == 0
