"""Runs and requests against one real vLLM server. Their own processes cannot import vLLM."""

import os
import signal
import time
from contextlib import contextmanager
from random import Random
from threading import Timer

import psutil
import pytest

from forkwise import Reasoner, UserError
from forkwise.configs.load import load_config
from forkwise.configs.schema import Vllm
from forkwise.engine.decoder import Request
from forkwise.engine.remote.vllm import ServerBackend
from forkwise.engine.remote.vllm_client import VllmClient
from forkwise.launch.inputs.gather import gather_inputs
from forkwise.launch.run_folder.folder import RunFolder
from forkwise.launch.stages.context import RunContext
from forkwise.launch.stages.self_training import sample_own_traces
from forkwise.models.load import load_model_config, load_vocabulary
from tests.commands import free_port, read_rows
from tests.services import vllm_peer as peer
from tests.services.vllm_peer import server  # noqa: F401

pytestmark = pytest.mark.services

SELF = {"kind": "sft", "traces": "self", "prompts": 48, "steps": 2, "learning_rate": 1e-3}


@pytest.fixture(scope="module")
def recipe(server, tmp_path_factory):  # noqa: F811
    """The recipe of a finished run, whose two ranks a launcher has started, as on two machines."""
    recipe = peer.write_recipe(
        tmp_path_factory.mktemp("server") / "run",
        peer.teach(server.base),
        stages={"self": SELF, "grpo": peer.GRPO | {"temperature": 1.2, "merge_step": "auto"}},
        retention={"prose": {"text": "prose"}},
        merge={"auto": {"steps": [0.5, 1.0], "problems": 16}},
        sharding={"zero": 3},
        vllm={"mode": "server", "url": f"{server.url}/v1"},
    )
    launcher = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    envs = [os.environ | launcher | {"RANK": rank, "LOCAL_RANK": "0"} for rank in "01"]
    peer.assert_ends_cleanly(*[peer.start_run(recipe, env) for env in envs])
    return recipe


def test_grpo_samples_from_the_policy_of_each_step(recipe):
    peer.assert_follows_the_policy(run := recipe.with_name("run"))
    assert [*run.rglob("weights-*"), *run.rglob("*pickle*")] == []


@pytest.mark.parametrize("stage", ["self", "grpo", "grpo-merged"])
def test_evaluation_gives_the_local_engines_rollouts(recipe, stage):
    peer.assert_local_rollouts(recipe.with_name("run"), stage)


def test_self_training_keeps_the_same_samples_on_any_number_of_ranks(recipe):
    config, folder = load_config(str(recipe)), RunFolder(recipe.with_name("run"))
    with RunContext(config, gather_inputs(config, {}), folder, None, None) as run:
        kept, dropped = sample_own_traces(run, "self", config.stages["self"], folder.initial_model)
    assert config.launch.ranks == 1
    stored = read_rows(folder.trace_file("self"))
    assert [example.problem.text for example in kept] == [row["text"] for row in stored]
    assert len(kept) > 5
    assert dropped


def test_eval_on_the_server_gives_the_local_engines_answers(recipe, server):  # noqa: F811
    VllmClient(Vllm(url=server.url)).reload_weights(model := recipe.with_name("run") / "model")
    VllmClient(Vllm(url=server.url)).reset_prefix_cache()
    rows = read_rows(recipe.with_name("run") / "stages" / "grpo" / "rollouts.jsonl")
    questions = [row["question"] for row in rows]
    remote = Reasoner(model, f"server.url={server.url}").generate_batch(questions)
    assert [r.tree for r in remote] == [r.tree for r in Reasoner(model).generate_batch(questions)]


@pytest.mark.parametrize("queued", [[], ["--slurm"]], ids=["here", "queued"])
@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"vocab_size": 512}, [], "not 512. Serve"),
        ({"num_hidden_layers": 3, "intermediate_size": 96}, [], "layers 2, not 3; MLP width 128,"),
        ({"hidden_size": 96, "head_dim": 64}, [], "size 64, not 96; attention width 64, not 128"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}, [], "RoPE base 100,"),
        ({"tie_word_embeddings": True}, [], "keep the old LM head"),
        ({}, ["threads.max_tokens=3000", "threads.max_total_tokens=3000"], "--max-model-len 30"),
        ({}, ["vllm.weights=nccl"], "vllm.weights=nccl needs"),
    ],
    ids=["vocabulary", "depth", "width", "rope", "tied", "context", "nccl"],
)
def test_a_wrong_server_is_refused_before_sft(
    server,  # noqa: F811
    forkwise,
    tmp_path,
    changes,
    settings,
    message,
    queued,
):
    recipe = peer.write_recipe(
        run := tmp_path / "run",
        peer.write_base(tmp_path / "base", **changes),
        stages={"sft": {"kind": "sft"}, "grpo": peer.GRPO},
        vllm={"mode": "server", "url": f"{server.url}/"},
    )
    result = forkwise("run", recipe, *settings, *queued)
    assert (result.code, message in result.err) == (2, True), result.err
    assert not (run / "stages" / "sft" / "model").exists()
    assert not (run / "slurm").exists()


@pytest.fixture
def connect(server):  # noqa: F811
    config = load_model_config(server.base)
    vocabulary = load_vocabulary(server.base, config)

    def backend(timeout, lengths):
        client, rng = VllmClient(Vllm(url=server.url, timeout=timeout)), Random(0)
        backend = ServerBackend(client, vocabulary, config.vocab_size, logprobs=False)
        for key, length in enumerate(lengths):
            backend.start(key, (rng.randrange(99),), Request((), length, stops=(), temperature=1))
        return backend

    return backend


def finish(backend, requests):
    """Return how many tokens the requests have sampled."""
    tokens = 0
    while requests:
        for update in backend.poll():
            tokens, requests = tokens + len(update.span.ids), requests - update.done
    return tokens


def test_a_request_may_queue_and_run_for_longer_than_the_timeout(connect):
    other_rank = connect(600, [2000] * 128)  # the server runs 32 at once
    running = set()
    while len(running) < 32:
        running.update(update.key for update in other_rank.poll())
    began, backend = time.monotonic(), connect(2, [40])
    Timer(5, lambda: [other_rank.cancel(key) for key in range(128)]).start()
    assert finish(backend, 1) == 40
    assert time.monotonic() - began > 4


@contextmanager
def frozen(*pids):
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("whole", [False, True], ids=["engine", "whole"])
def test_a_server_that_hangs_times_out(server, connect, whole):  # noqa: F811
    backend, engine = connect(2, [2000]), psutil.Process(server.pid).children(recursive=True)
    with frozen(*[process.pid for process in engine], *[server.pid] * whole):
        began = time.monotonic()
        with pytest.raises(UserError, match=r"within vllm\.timeout, 2 seconds"):
            finish(backend, 1)
        assert time.monotonic() - began < 10
    backend.cancel(0)


def test_a_cancelled_request_stops_on_the_server(server, connect):  # noqa: F811
    client = VllmClient(Vllm(url=server.url))
    before, backend = client.generated_tokens(), connect(600, [2000, 20])
    assert finish(backend, 1) >= 20
    backend.cancel(0)
    counts = [before, -1]
    while counts[-1] != counts[-2]:
        time.sleep(1)
        counts.append(client.generated_tokens())
    assert 20 < counts[-1] - before < 1000


def test_a_folder_that_the_server_cannot_read_is_named_and_harms_no_later_run(
    server,  # noqa: F811
    connect,
    tmp_path,
):
    client = VllmClient(Vllm(url=server.url, timeout=60))
    with pytest.raises(UserError, match=f"must be able to read {tmp_path / 'unseen'}"):
        client.reload_weights(tmp_path / "unseen")
    client.reload_weights(server.base)
    assert finish(connect(60, [5]), 1) == 5
