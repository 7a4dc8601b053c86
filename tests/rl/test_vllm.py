"""What real vLLM on a CPU cannot show: weights by NCCL, and sizes that no tiny model reaches."""

import json
from dataclasses import dataclass, field
from threading import Event

import pytest
import torch
from accelerate import PartialState
from trl.generation import weight_transfer

from forkwise.configs.schema import Engine, Threads, Vllm
from forkwise.data.problems import Problem
from forkwise.errors import UserError
from forkwise.rl.distributed.world import World
from forkwise.rl.engines import vllm_server
from forkwise.rl.engines.vllm_spec import VllmSpec, context_needed
from tests.servers import Handler, listening
from tests.support import plain_model, vocabulary

PAGES = {
    "/health": {},
    "/v1/models": {"data": [{"id": "served"}]},
    "/server_info": {"vllm_config": {"model_config": {"dtype": "torch.bfloat16"}}},
    "/get_world_size": {"world_size": 2},
}


@dataclass
class Wire:
    """A list stands for the NCCL group."""

    posts: list = field(default_factory=list)
    sent: list = field(default_factory=list)
    hangs: bool = False
    over: Event = field(default_factory=Event)


class Server(Handler):
    def do_GET(self):
        self.reply(PAGES[self.path.partition("?")[0]])

    def do_POST(self):
        wire = self.server.state
        wire.posts.append((self.path.partition("?")[0], json.loads(self.body() or "{}")))
        if wire.hangs and self.path == "/update_weights":
            return wire.over.wait()
        return self.reply({})


@pytest.fixture
def nccl(monkeypatch, tmp_path):
    """An engine on TRL's own classes, with stand-ins for what those import from vLLM."""
    PartialState()
    monkeypatch.setenv("VLLM_PORT", "1")
    with listening(Server, Wire()) as wire:
        for name, value in {
            "is_vllm_available": lambda: True,
            "_HAS_STATEFUL_TRAINER_ENGINE": True,
            "get_ip": lambda: "127.0.0.1",
            "get_open_port": lambda: 1,
            "open_trainer_endpoint": lambda _: wire,
            "packed_nccl_broadcast_producer": lambda iterator, **_: wire.sent.extend(iterator),
        }.items():
            monkeypatch.setattr(weight_transfer, name, value, raising=False)
        plain_model("llama").save_pretrained(tmp_path, max_shard_size=20_000)
        vocabulary().tokenizer.save_pretrained(tmp_path)
        settings = Vllm("server", wire.url, weights="nccl", timeout=1)
        spec = VllmSpec(settings, Engine("bfloat16"), tmp_path, 64, 1, logprobs=True)
        yield vllm_server.VllmServer(spec, World(), None), wire
        wire.over.set()


def test_nccl_sends_the_tensors_that_it_has_announced(nccl, tmp_path):
    engine, wire = nccl
    for changed in (True, False, True):
        with engine.serving(tmp_path, changed=changed):
            pass
    update = ["/start_weight_update", "/update_weights", "/finish_weight_update"]
    paths = ["/init_weight_transfer_engine", *[*update, "/reset_prefix_cache"] * 2]
    assert [path for path, _ in wire.posts] == paths
    listed, weights = wire.posts[2][1]["update_info"], plain_model("llama").bfloat16().state_dict()
    assert [name for name, _ in wire.sent] == listed["names"] * 2
    assert [list(tensor.shape) for _, tensor in wire.sent] == listed["shapes"] * 2
    assert set(listed["dtype_names"]) == {"bfloat16"}
    torch.testing.assert_close({n: t.cpu() for n, t in wire.sent}, dict(weights), rtol=0, atol=0)


def test_a_transfer_that_hangs_times_out(nccl, tmp_path):
    engine, wire = nccl
    wire.hangs = True
    with (
        pytest.raises(UserError, match=r"timed out.*vllm\.weights=folder"),
        engine.serving(tmp_path),
    ):
        pass


@pytest.mark.parametrize(("limit", "expected"), [(131072, 1301), (1024, 1024)])
def test_the_context_follows_the_longest_prompt_and_the_budget(limit, expected):
    config = plain_model("llama").config
    config.max_position_embeddings = limit
    problems = [Problem("?" * (298 if n == 150 else n % 7 + 1), "1") for n in range(300)]
    assert len(vocabulary().conversation(problems[150].turns())) == 300
    threads = Threads(max_total_tokens=1000)
    assert context_needed(problems, threads, config, vocabulary()) == expected
