"""llama.cpp's server on the loopback interface, with a Llama model's weights in float32."""

import json
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import gguf
import torch
from transformers import PreTrainedModel

from forkwise.configs.errors import UserError

_HOST = "127.0.0.1"
_SECONDS = 600  # to start, or to answer

Complete = Callable[..., Any]  # takes and returns the fields of /completion


def write_gguf(model: PreTrainedModel, path: Path) -> None:
    """Its tokens are numbers, since the server is given ids."""
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise UserError("the benchmark 'llama' needs a Llama model with unscaled positions")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"{row}," for row in range(config.vocab_size)])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = parameter.detach()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and not halves
            halves = tensor.unflatten(0, (-1, 2, config.head_dim // 2))
            tensor = halves.transpose(1, 2).flatten(0, 2)
        writer.add_tensor(str(names.get_name(name, (".weight", ".bias"))), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def serving(weights: Path, *flags: object) -> Iterator[Complete]:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        port = probe.getsockname()[1]
    key, opener = secrets.token_hex(), build_opener(ProxyHandler({}))

    def complete(**fields: Any) -> Any:
        headers = {"Authorization": f"Bearer {key}"}
        request = Request(f"http://{_HOST}:{port}/completion", json.dumps(fields).encode(), headers)
        with opener.open(request, timeout=_SECONDS) as response:
            return json.load(response)

    command = [
        *("llama-server", "--model", weights, "--host", _HOST, "--port", port, "--api-key", key),
        *("--threads", torch.get_num_threads(), "--offline", *flags),
    ]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + _SECONDS
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(OSError):
                    complete(prompt=[3], n_predict=1)
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise UserError(f"llama-server did not start:\n{''.join(log.readlines()[-5:])}")
            yield complete
        finally:
            server.kill()
