"""The refusals that need no vLLM, or a second server. Those of a real one are in `services`."""

from dataclasses import dataclass

import pytest
from transformers import AutoConfig

from forkwise.configs.load import load_config
from forkwise.configs.schema import Vllm
from forkwise.errors import UserError
from forkwise.launch import vllm_check
from forkwise.launch.planner.search import model_config
from forkwise.launch.vllm_server_check import check_server, shape_differences
from tests.commands import free_port
from tests.servers import Handler, listening

MODELS = {"data": [{"id": "served", "max_model_len": 100}]}


@dataclass
class Pages:
    models: object
    options: dict | None


class Server(Handler):
    def do_GET(self):
        pages = self.server.state
        if self.path == "/v1/models":
            return self.reply(pages.models)
        info = {"vllm_config": {"model_config": pages.options}}
        return self.reply(info, 200 if pages.options else 404)


@pytest.mark.parametrize(
    ("pages", "message"),
    [
        (Pages(b"<html>", None), "Is that a vLLM server"),
        (Pages(MODELS, None), "VLLM_SERVER_DEV_MODE=1"),
        (Pages(MODELS, {"logprobs_mode": "raw_logprobs"}), "--logprobs-mode processed_logprobs"),
        (Pages(MODELS, {"quantization": "fp8"}), "quantized model.* It also gives log-prob"),
    ],
    ids=["other", "production", "logprobs", "quantized"],
)
def test_a_server_that_was_started_wrongly_is_told_how(pages, message):
    with listening(Server, pages), pytest.raises(UserError, match=message):
        check_server(Vllm("server", pages.url), None, 100, "")


def test_no_server_is_refused_before_sft_but_may_yet_come_for_a_queued_run(forkwise, tmp_path):
    settings = [
        f"run.dir={tmp_path}",
        "vllm.mode=server",
        f"vllm.url=http://127.0.0.1:{free_port()}",
    ]
    queued = forkwise("run", "smoke", *settings, "--slurm")
    assert (queued.code, "The job checks it again" in queued.err) == (0, True)
    result = forkwise("run", "smoke", *settings)
    assert (result.code, f"Start it on {tmp_path / 'initial'}" in result.err) == (2, True)
    assert (tmp_path / "initial" / "config.json").exists()
    assert not (tmp_path / "stages" / "sft" / "model").exists()


@pytest.fixture
def no_vllm(monkeypatch):
    monkeypatch.setattr(vllm_check, "find_spec", lambda name: None)


@pytest.mark.usefixtures("no_vllm")
@pytest.mark.parametrize("queued", [[], ["--slurm"]])
def test_a_missing_package_is_refused_before_anything_is_written(forkwise, tmp_path, queued):
    result = forkwise("run", "smoke", f"run.dir={tmp_path}", "vllm.mode=colocate", *queued)
    assert (result.code, "forkwise[vllm]" in result.err, [*tmp_path.iterdir()]) == (2, True, [])


@pytest.mark.usefixtures("no_vllm")
def test_a_finished_run_needs_no_vllm(forkwise, run):
    assert forkwise("run", "smoke", f"run.dir={run}", "vllm.mode=colocate").code == 0


def test_a_share_of_memory_must_hold_the_weights_and_one_context():
    """Qwen3-8B has 15.3 GiB of weights, and 40,960 tokens take 5.6 GiB."""
    config = load_config("qwen3-8b", ["engine.dtype=bfloat16", "vllm.memory_share=0.25"])
    vllm_check.check_memory_share(config, model_config(config), 16384, 80 * 2**30)
    with pytest.raises(UserError, match=r"more than 0\.27 of this GPU"):
        vllm_check.check_memory_share(config, model_config(config), 40960, 80 * 2**30)


def test_a_tensor_parallel_worker_describes_its_part_of_each_matrix():
    description = """
    (layers): ModuleList()(
      (0-1, 3): 3 x Layer()(
        (o_proj): RowParallelLinear(in_features=16, output_features=64, bias=False, tp_size=4, x=1)
        (experts): ModuleList()(
          (0-7): 8 x Expert()
      (2): OtherLayer()(
    """
    model = AutoConfig.for_model("llama", hidden_size=64, num_hidden_layers=4)
    assert shape_differences(description, model) == ""
    assert shape_differences(description.replace("=4", "=2"), model) == "attention width 32, not 64"
