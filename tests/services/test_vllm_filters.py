"""Top-k and top-p on real vLLM keep the tokens that transformers' warpers keep."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from forkwise import Reasoner
from tests.engine.local.test_filters import warped
from tests.services import vllm_peer as peer
from tests.services.vllm_peer import server  # noqa: F401

pytestmark = pytest.mark.services

CASES = [
    {"temperature": 0.2, "top_k": 0, "top_p": 0.5},
    {"temperature": 2.0, "top_k": 6, "top_p": 0.6},
]
DRAWS = 100
# As an evaluation does it, in a process that can import vLLM.
ON_RANKS = """
import json, sys
from pathlib import Path
from forkwise.configs.load import load_config
from forkwise.configs.schema import Threads
from forkwise.launch.distributed.sampler import VllmReasoner, VllmSampler
from forkwise.storage.ownership import Output

model, folder, cases, draws, *settings = sys.argv[1:]
sampler = VllmSampler(load_config("smoke", settings), 128, Output(Path(folder, "spec")), None)
reasoner = VllmReasoner(Path(model), sampler, threads=Threads(max_tokens=1))
answers = [reasoner.generate_batch(["q"] * int(draws), **case) for case in json.loads(cases)]
sampler.stop()
drawn = [sorted({response.tree[0]["sampled"][0] for response in own}) for own in answers]
Path(folder, "drawn.json").write_text(json.dumps(drawn))
"""


@torch.no_grad()
def kept_tokens(base):
    words = Reasoner(base).vocabulary
    logits = AutoModelForCausalLM.from_pretrained(base)(torch.tensor([words.prompt("q")])).logits
    logits[0, -1, words.never_sampled(logits.shape[-1])] = -torch.inf
    return [warped(logits[0, -1], **case).nonzero()[:, 0].tolist() for case in CASES]


def drawn_on_ranks(base, folder, *settings):
    command = [sys.executable, "-c", ON_RANKS, base, folder, json.dumps(CASES), str(DRAWS)]
    subprocess.run([*command, *settings], env=peer.with_vllm(), check=True, timeout=1800)
    return json.loads((folder / "drawn.json").read_text())


def test_on_a_server_that_two_ranks_share(server, tmp_path):  # noqa: F811
    settings = "vllm.mode=server", f"vllm.url={server.url}", "launch.ranks=2"
    assert drawn_on_ranks(server.base, tmp_path, *settings) == kept_tokens(server.base)


def test_colocated(tmp_path):
    base = peer.write_base(tmp_path / "base")
    assert drawn_on_ranks(base, tmp_path, "vllm.mode=colocate") == kept_tokens(base)
