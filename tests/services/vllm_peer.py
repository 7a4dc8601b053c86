"""Real vLLM on a CPU, and tiny models for it. `install_vllm.sh` puts it in $FORKWISE_VLLM."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml
from transformers import Qwen3Config, Qwen3ForCausalLM

from forkwise import Reasoner
from forkwise.configs.load import load_config
from forkwise.configs.schema import Vllm
from forkwise.engine.remote.vllm_client import Unreachable, VllmClient
from forkwise.launch.inputs.gather import sample_texts
from forkwise.models.init import new_tokenizer
from tests.commands import call, free_port, read_rows

CONTEXT, SERVED_CONTEXT = 4096, 2048
COMMON = {
    "task": {"name": "powers", "options": {"terms": [2, 3], "heavy": [2, 3]}},
    "threads": {"max_width": 4, "max_tokens": 64, "max_total_tokens": 256},
    "eval": {"problems": 48},
    "wandb": {"mode": "disabled"},
}
# At this rate, a sampler that misses one update is further than 1e-3 from the trainer.
GRPO = {"kind": "grpo", "steps": 6, "prompts": 4, "rollouts": 4, "learning_rate": 1e-3}
_ON_A_CPU = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
}


def peer_path(name):
    return next(Path(os.environ["FORKWISE_VLLM"]).glob(name))


def with_vllm():
    """The environment of a process that imports forkwise and vLLM alike, as with the extra."""
    paths = [os.environ.get("PYTHONPATH"), str(peer_path("lib/python*/site-packages"))]
    return os.environ | _ON_A_CPU | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def write_base(folder, **changes):
    """A Qwen3 as it is published: with no tags in its tokenizer, and spare rows for them."""
    tokenizer = new_tokenizer(sample_texts(load_config("smoke")))
    shape = {
        "vocab_size": len(tokenizer) + 64,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,  # the narrowest that vLLM takes on a CPU
        "max_position_embeddings": CONTEXT,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
        "initializer_range": 0.05,
        "eos_token_id": tokenizer.eos_token_id,
    }
    torch.manual_seed(0)
    Qwen3ForCausalLM(Qwen3Config(**shape | changes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_recipe(run, model, **sections):
    recipe = COMMON | {"run": {"dir": str(run)}, "model": {"name": str(model)}} | sections
    (file := run.with_suffix(".yaml")).write_text(yaml.safe_dump(recipe, sort_keys=False))
    return file


def teach(base):
    """Train a model on forkwise's own engine, until it forks and is right now and then."""
    sft = {"kind": "sft", "steps": 400, "batch_size": 16, "learning_rate": 5e-3, "decay_share": 0.5}
    run = base.with_name("taught")
    assert call("run", write_recipe(run, base, stages={"sft": sft | {"spawn_share": 0.8}})) == 0
    return run / "stages" / "sft" / "model"


def start_run(recipe, env):
    command = [sys.executable, "-m", "forkwise", "run", recipe]
    pipe, joined = subprocess.PIPE, subprocess.STDOUT
    return subprocess.Popen(command, env=env, stdout=pipe, stderr=joined, text=True)


def assert_ends_cleanly(*processes):
    try:
        for process in processes:
            output = process.communicate(timeout=1800)[0]
            assert process.returncode == 0, output
            assert not re.search("Traceback|leaked|Loading safetensors", output), output
    finally:
        for process in processes:
            process.kill()


def assert_local_rollouts(run, stage):
    rows = read_rows(run / "stages" / stage / "rollouts.jsonl")
    local = Reasoner(run / "stages" / stage / "model").generate_batch([r["question"] for r in rows])
    assert [row["ids"] for row in rows] == [response.tree for response in local]
    assert sum(bool(response.widths) for response in local) >= 10


def assert_follows_the_policy(run):
    rows = [row for row in read_rows(run / "metrics.jsonl") if "logprob_gap" in row]
    print("logprob_gap", [row["logprob_gap"] for row in rows], "kl", [row["kl"] for row in rows])
    assert len(rows) == GRPO["steps"]
    assert max(row["spawn_rate"] for row in rows) > 0
    assert min(row["kl"] for row in rows[-3:]) > 1e-3  # so stale weights would show in the gap
    assert max(row["logprob_gap"] for row in rows) < 1e-3


@dataclass
class Served:
    url: str
    base: Path
    pid: int  # of its process group


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("served"), free_port()
    command = [peer_path("bin/vllm"), "serve", base := write_base(folder / "base")]
    command += f"--host 127.0.0.1 --port {port} --logprobs-mode processed_logprobs".split()
    command += f"--dtype float32 --max-model-len {SERVED_CONTEXT} --max-num-seqs 32".split()
    command += ["--enforce-eager", "--block-size=32", "--scheduling-policy=priority"]
    env, log = with_vllm() | {"VLLM_SERVER_DEV_MODE": "1"}, folder / "log"
    with log.open("w") as output:
        process = subprocess.Popen(command, env=env, stdout=output, stderr=output, process_group=0)
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 600
        while not _is_up(url):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield Served(url, base, process.pid)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_up(url):
    try:
        return bool(VllmClient(Vllm(url=url)).model())
    except Unreachable:
        return False
