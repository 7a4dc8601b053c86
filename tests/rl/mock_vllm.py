"""The parts of vLLM's documented interface that TRL and forkwise use, on a plain forward pass.

It shows that we keep to that interface as we read it. It is no evidence about vLLM itself.
"""

import json
import sys
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace as Record

import torch
from transformers import AutoModelForCausalLM


@dataclass
class SamplingParams:
    temperature: float = 1.0
    max_tokens: int = 16
    stop_token_ids: tuple = ()
    ignore_eos: bool = False
    logit_bias: dict | None = None
    seed: int | None = None
    logprobs: int | None = None
    detokenize: bool = True


class Engine:
    """A whole request in each step, the latest first."""

    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder)
        self.requests, self.asleep = {}, set()

    @torch.no_grad()
    def load_weights(self, weights):
        assert "weights" not in self.asleep
        for name, tensor in weights:
            assert tensor.shape == self.model.get_parameter(name).shape
            self.model.get_parameter(name).copy_(tensor)

    @torch.no_grad()
    def sample(self, prompt, params):
        assert not self.asleep
        assert params.logprobs == 0
        generator, ids, logprobs = torch.Generator().manual_seed(params.seed), [], []
        while len(ids) < params.max_tokens and not (ids and ids[-1] in params.stop_token_ids):
            logits = self.model(torch.tensor([prompt + ids])).logits[0, -1]
            for token, bias in params.logit_bias.items():
                logits[int(token)] += max(bias, -100)
            row = (logits / params.temperature).log_softmax(0)
            ids.append(row.exp().multinomial(1, generator=generator).item())
            logprobs.append(row[ids[-1]].item())
        return ids, logprobs

    def add_request(self, request_id, prompt, params):
        assert isinstance(request_id, str)
        assert request_id not in self.requests
        self.requests[request_id] = prompt["prompt_token_ids"], params

    def step(self):
        request_id, request = self.requests.popitem()
        ids, logprobs = self.sample(*request)
        rows = [{token: Record(logprob=p)} for token, p in zip(ids, logprobs, strict=True)]
        output = Record(token_ids=ids, logprobs=rows)
        going = [Record(request_id=other, finished=False) for other in self.requests]
        return [*going, Record(request_id=request_id, finished=True, outputs=[output])]


class LLM:
    def __init__(self, model, logprobs_mode, **_):
        assert logprobs_mode == "processed_logprobs"
        engine = self.llm_engine = Engine(model)
        engine.model_executor = Record(driver_worker=Record(model_runner=Record(model=engine)))

    def sleep(self, level):
        self.llm_engine.asleep = {"weights", "kv_cache"}
        for parameter in self.llm_engine.model.parameters():
            parameter.data.fill_(torch.nan if level == 2 else 0)

    def wake_up(self, tags):
        self.llm_engine.asleep -= set(tags)

    def reset_prefix_cache(self):
        assert not self.llm_engine.requests


def serve(folder, wire):
    """On loopback. A file stands for the NCCL group that weights travel through."""
    engine = Engine(folder)
    model_config = {"logprobs_mode": "processed_logprobs"}
    pages = {
        "/health": {},
        "/v1/models": {"data": [{"id": "served"}]},
        "/server_info": {"vllm_config": {"model_config": model_config}},
    }

    def complete(model, prompt, return_token_ids, return_tokens_as_token_ids, **settings):
        neutral = {"n": 1, "repetition_penalty": 1, "top_p": 1, "top_k": 0, "min_p": 0}
        assert {key: settings.pop(key) for key in neutral} == neutral
        ids, logprobs = engine.sample(prompt[0], SamplingParams(**settings))
        tokens = [f"token_id:{token}" for token in ids]
        table = {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": [None] * len(ids)}
        return {"choices": [{"prompt_token_ids": prompt[0], "token_ids": ids, "logprobs": table}]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(pages[self.path.partition("?")[0]])

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
            if self.path == "/finish_weight_update":
                engine.load_weights(torch.load(wire))
            self.reply(complete(**body) if self.path == "/v1/completions" else {})

        def reply(self, value):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def install(wire):
    """In this process, which has imported TRL without finding vLLM."""
    from trl.generation import vllm_client, vllm_generation

    sys.modules["vllm"] = sys.modules[__name__]
    for module in (vllm_client, vllm_generation):
        module.is_vllm_available = lambda min_version=None: min_version is None
    vllm_generation.LLM = LLM
    vllm_client.VLLMClient.init_communicator = lambda self, device: None  # it needs CUDA
    vllm_client.NCCLTrainerSendWeightsArgs = Record
    vllm_client.NCCLWeightTransferEngine = Record(
        trainer_send_weights=lambda iterator, trainer_args: torch.save(list(iterator), wire)
    )
