"""Settings that are each valid, and cannot run together."""

import re

from forkwise.configs.errors import UserError
from forkwise.configs.schema import Config, GrpoStage


def check_combinations(config: Config) -> None:
    scratch = config.model.scratch
    if scratch.width % (2 * scratch.heads):
        raise UserError("model.scratch.width must be a multiple of twice model.scratch.heads")
    taught = any(getattr(stage, "traces", None) == "teacher" for stage in config.stages.values())
    if taught != bool(config.teacher.url):
        raise UserError("teacher.url and stages.<name>.traces=teacher go together: set both")
    if (config.vllm.mode == "server") != bool(config.vllm.url):
        raise UserError("vllm.url and vllm.mode=server go together: set both")
    if config.vllm.mode != "none" and config.threads.join == "cache":
        raise UserError("threads.join=cache stitches keys together, which vLLM cannot do")
    if config.lora.rank and config.model.name is None:
        raise UserError("lora.rank needs a trained model to adapt: set model.name")
    check_sharding(config)


def check_machines(config: Config, machines: int) -> None:
    if machines > 1 and re.match(r"\w+://(localhost|127\.|\[::1\])", config.vllm.url or ""):
        raise UserError("vllm.url must name the server so that every machine reaches it")


def check_sharding(config: Config) -> None:
    sharding, ranks = config.sharding, config.launch.ranks
    if ranks % sharding.tensor:
        raise UserError(f"sharding.tensor={sharding.tensor} does not divide launch.ranks={ranks}")
    if sharding.offload_optimizer and not sharding.zero:
        raise UserError("sharding.offload_optimizer needs a sharding.zero of 1 or more")
    if sharding.offload_parameters and sharding.zero != 3:
        raise UserError("sharding.offload_parameters needs sharding.zero=3")
    if sharding.tensor > 1 and config.lora.rank:
        raise UserError("sharding.tensor cannot split LoRA's layers: use sharding.zero")
    for name, stage in config.stages.items():
        traces = stage.traces_per_step()
        if stage.optimizer == "muon" and (config.uses_deepspeed() or config.lora.rank):
            raise UserError(
                f"stages.{name}.optimizer: muon needs whole matrices on one process; "
                "use adamw with launch.ranks, sharding, lora or vllm"
            )
        if isinstance(stage, GrpoStage) and traces % ranks:
            raise UserError(
                f"stages.{name}: its {traces} rollouts a step do not split evenly "
                f"over launch.ranks={ranks}"
            )
        if traces < ranks // sharding.tensor:
            raise UserError(
                f"stages.{name}: its {traces} traces a step are too few for launch.ranks={ranks}"
            )
