"""Comparing a vLLM server with what a run needs of it."""

import re
from math import prod

from transformers import PreTrainedConfig

from forkwise.configs.schema import Vllm
from forkwise.engine.remote.vllm_client import VllmClient
from forkwise.errors import UserError
from forkwise.launch.planner.sizes import sizes_of
from forkwise.rl.engines.vllm_server import nccl_obstacle

# Where vLLM's description of its model gives each figure. A tensor-parallel worker describes its
# own part of a matrix, so the figure is the product of the groups.
_FIGURES = {
    "rows of embeddings": r"org_vocab_size=(\d+)",
    "hidden size": r"embedding_dim=(\d+)",
    "attention width": r"\(o_proj\): \w+\(in_features=(\d+),.* tp_size=(\d+)",
    "MLP width": r"\(down_proj\): \w+\(in_features=(\d+),.* tp_size=(\d+)",
    "RoPE base": r"\(rotary_emb\): RotaryEmbedding\(.* base=([\d.]+)",
}
_NUMBERED = re.compile(r"^( +)\([\d, -]+\): (?:(\d+) x )?", re.MULTILINE)


def check_server(
    settings: Vllm, model: PreTrainedConfig | None, context: int, what_to_serve: str
) -> None:
    """Refuse a server that could not sample from `model` with this much context."""
    client = VllmClient(settings)
    served_context, server = client.model().get("max_model_len") or 0, client.config()
    options, faults = server.get("model_config", {}), []
    if model and (differences := shape_differences(client.describe_model(), model)):
        faults.append(f"holds another model: {differences}. {what_to_serve}")
    if options.get("quantization"):
        faults.append(f"holds a quantized model, which takes no new weights. {what_to_serve}")
    if served_context < context:
        faults.append(
            f"has a context of {served_context} tokens. Start it with --max-model-len {context} or "
            "more, or lower threads.max_total_tokens."
        )
    if options.get("logprobs_mode") != "processed_logprobs":
        faults.append(
            "gives log-probabilities from before the temperature. Start it with "
            "--logprobs-mode processed_logprobs."
        )
    on_cpu = server.get("device_config", {}).get("device") == "cpu"
    if on_cpu and model and getattr(model, "tie_word_embeddings", False):
        faults.append(
            "runs on a CPU, where it would keep the old LM head of a model with tied embeddings. "
            "Set vllm.mode=colocate."
        )
    if faults:
        raise UserError(client.phrase(" It also ".join(faults)))
    if settings.weights == "nccl" and (obstacle := nccl_obstacle(server)):
        raise UserError(f"vllm.weights=nccl needs {obstacle}")


def shape_differences(description: str, model: PreTrainedConfig) -> str:
    """List how a served model differs from `model`, in the figures that both sides give."""
    served: dict[str, float] = {}
    for name, pattern in _FIGURES.items():
        if found := re.search(pattern, description):
            served[name] = prod(map(float, found.groups()))
    if numbered := _NUMBERED.findall(description):
        outermost = min(indent for indent, _ in numbered)
        served["layers"] = sum(int(count or 1) for indent, count in numbered if indent == outermost)
    sizes, rope = sizes_of(model), getattr(model.get_text_config(), "rope_parameters", None) or {}
    inputs = {name.split(".")[-2]: shape[-1] for name, shape in reversed(sizes.shapes.items())}
    own = {
        "rows of embeddings": sizes.vocabulary,
        "hidden size": sizes.hidden,
        "layers": sizes.layers,
        "attention width": inputs.get("o_proj"),
        "MLP width": inputs.get("down_proj"),
        "RoPE base": rope.get("rope_theta"),
    }
    return "; ".join(
        f"{name} {served[name]:.10g}, not {value:.10g}"
        for name, value in own.items()
        if value and served.get(name, value) != value
    )
