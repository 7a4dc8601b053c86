"""Refusing a run whose vLLM is missing or wrong, before anything is trained or queued."""

from __future__ import annotations

import logging
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forkwise.configs.schema import Config, GrpoStage
from forkwise.configs.validate import check_vllm_url
from forkwise.engine.remote.vllm_client import Unreachable, VllmClient
from forkwise.errors import UserError
from forkwise.launch.run_folder.folder import RunFolder

if TYPE_CHECKING:
    from forkwise.launch.stages.context import RunContext

_OVERHEAD = 2**30  # the least that vLLM takes for activations, in bytes
_PROBE_SECONDS = 20.0  # a firewall around a login node may drop the connection in silence

_log = logging.getLogger(__name__)


def check_vllm(config: Config, *, queued: bool) -> None:
    """Check what can be known before a run reads its data. `try_vllm` checks the rest.

    A `queued` run starts later and on other machines, where the server may be in reach if it is not
    here. A run that has begun may be finished, and then needs no vLLM.
    """
    if config.vllm.mode == "none" or (not queued and RunFolder(Path(config.run.dir)).begun()):
        return
    if queued:
        check_vllm_url(config.vllm.url, config.slurm.nodes)
    _check_package(config)
    if not config.vllm.url:
        return
    # Made in any case, since that checks the URL.
    client = VllmClient(replace(config.vllm, timeout=min(config.vllm.timeout, _PROBE_SECONDS)))
    if queued:
        try:
            client.model()
        except Unreachable as error:
            _log.warning("%s The job checks it again before it trains.", error)
        else:
            _check_before_queueing(config)


def try_vllm(run: RunContext) -> None:
    """Check vLLM against the initial model. A new run also sends it that model's weights."""
    if not run.sampler:
        return
    import torch

    from forkwise.launch.vllm_server_check import check_server
    from forkwise.models.load import load_model_config

    config, initial = run.config, run.folder.initial_model
    _check_package(config)
    model, context = load_model_config(initial), run.sampler.context
    if config.vllm.url:
        try:
            check_server(config.vllm, model, context, f"Serve {initial}, or a model of its shape.")
        except Unreachable as error:
            raise UserError(f"{error} Start it on {initial}, or a model of its shape.") from None
        if config.vllm.weights == "nccl" and not torch.cuda.is_available():
            raise UserError("vllm.weights=nccl needs a GPU on this machine")
    elif torch.cuda.is_available():
        check_memory_share(config, model, context, torch.cuda.mem_get_info()[1])
    if not run.folder.finished():
        run.reasoner(initial).generate_batch([])


def check_memory_share(config: Config, model: Any, context: int, memory: int) -> None:
    """Refuse a share of a GPU's `memory` that cannot hold the weights and one thread's context."""
    from forkwise.launch.planner.sizes import sizes_of
    from forkwise.models.precision import compute_dtype

    sizes = sizes_of(model)
    elements = sizes.elements() + sizes.kv_elements() * context
    least = (compute_dtype(config.engine).itemsize * elements + _OVERHEAD) / memory
    has_grpo = any(isinstance(stage, GrpoStage) for stage in config.stages.values())
    if has_grpo and config.vllm.memory_share < least:
        raise UserError(
            f"vllm.memory_share: vLLM needs more than {least:.2f} of this GPU for the weights and "
            f"one context of {context} tokens. Raise it, lower threads.max_total_tokens, or set "
            "vllm.mode=server"
        )


def _check_package(config: Config) -> None:
    """Look for vLLM where it is needed. Through a folder, a server is reached by HTTP alone."""
    settings = config.vllm
    if (not settings.url or settings.weights == "nccl") and not find_spec("vllm"):
        setting = "vllm.weights=nccl" if settings.url else "vllm.mode=colocate"
        raise UserError(
            f"{setting} needs vLLM, which the extra forkwise[vllm] installs. "
            "With vllm.mode=none, forkwise's own engine samples"
        )


def _check_before_queueing(config: Config) -> None:
    """Check a server with no initial model at hand. One made from scratch has no shape yet."""
    from forkwise.launch.vllm_server_check import check_server
    from forkwise.models.context import context_length
    from forkwise.models.init import tagged_vocabulary

    model, context = None, min(config.threads.max_tokens, config.model.scratch.context)
    if config.model.name:
        model, vocabulary = tagged_vocabulary(config.model.name, config.template)
        text = model.get_text_config()
        text.vocab_size = max(text.vocab_size, len(vocabulary.tokenizer))
        context = min(config.threads.max_tokens, context_length(model))
    advice = "Serve model.name or, if it has no spare rows for the tags, the run's initial/."
    check_server(config.vllm, model, context, advice)
