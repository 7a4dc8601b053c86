"""Turning one of TRL's configs, and a trainer's `key=value` settings, into a run's settings."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, TypeVar

import torch
from omegaconf import OmegaConf
from trl import GRPOConfig, SFTConfig

from forkwise.configs import schema
from forkwise.configs.load import flatten, override
from forkwise.configs.validate import check_combinations, check_values
from forkwise.errors import UserError
from forkwise.models.metadata import ModelMetadata
from forkwise.models.precision import compute_dtype

STAGE = "train"

_Arguments = TypeVar("_Arguments", SFTConfig, GRPOConfig)

# The arguments that transformers' training loop acts on as it always does.
_PASSED_ON = """
    output_dir learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim optim_args
    weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm tf32 logging_strategy
    logging_steps logging_first_step log_level disable_tqdm report_to run_name project eval_strategy
    eval_steps eval_delay eval_on_start save_strategy save_steps save_total_limit save_only_model
""".split()  # noqa: SIM905
# Those that become settings, that the config has acted on itself, or that change no result here.
_UNDERSTOOD = """
    seed max_steps num_train_epochs per_device_train_batch_size gradient_accumulation_steps bf16
    activation_checkpointing gradient_checkpointing per_device_eval_batch_size num_generations
    num_generations_eval generation_batch_size steps_per_generation num_iterations temperature beta
    epsilon epsilon_high mask_truncated_completions max_completion_length chat_template_kwargs
    reward_weights use_cpu do_train do_eval local_rank remove_unused_columns dataset_num_proc
    dataloader_num_workers dataloader_pin_memory packing padding_free pad_to_multiple_of ddp_timeout
""".split()  # noqa: SIM905
# Those of which one more value is what these trainers do anyway.
_ALSO = {
    "scale_rewards": "none",
    "max_length": None,
    "completion_only_loss": True,
    "assistant_only_loss": True,
    "shuffle_dataset": True,
    "disable_dropout": True,
    "activation_checkpointing_kwargs": {"use_reentrant": False},
    "gradient_checkpointing_kwargs": {"use_reentrant": False},
}


@dataclass
class _Settings:
    """What a trainer takes as `key=value`, since TRL has no argument for it."""

    threads: schema.Threads
    latency: schema.Latency
    template: dict[str, Any]
    task: schema.TaskConfig = field(default_factory=lambda: schema.TaskConfig("math"))
    reward: schema.Reward = field(default_factory=schema.Reward)
    engine: schema.Engine = field(default_factory=schema.Engine)
    lora: schema.Lora = field(default_factory=schema.Lora)
    sharding: schema.Sharding = field(default_factory=schema.Sharding)
    micro_tokens: int = schema.Stage.micro_tokens
    spawn_share: float = schema.SftStage.spawn_share
    drop_uniform_groups: bool = False
    plan_weight: float = schema.GrpoStage.plan_weight


def passed_on(args: SFTConfig | GRPOConfig) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _PASSED_ON}


def checked_arguments(args: Any, kind: type[_Arguments]) -> _Arguments:
    """Return the given config, or else a default one. Refuse anything that would be ignored."""
    args = args or kind(bf16=compute_dtype(schema.Engine()) == torch.bfloat16)
    if not isinstance(args, kind):
        raise UserError(f"args must be a trl.{kind.__name__}, not a {type(args).__name__}")
    if args.use_cpu and torch.cuda.is_available():
        raise UserError("args: use_cpu would be ignored. Hide the GPUs with CUDA_VISIBLE_DEVICES=")
    usual = kind(args.output_dir, use_cpu=args.use_cpu, bf16=args.bf16)
    refused = [
        f"{name}={value!r:.40}"
        for name in (each.name for each in fields(kind))
        if name not in (*_PASSED_ON, *_UNDERSTOOD)
        and (value := getattr(args, name)) != getattr(usual, name)
        and (name, value) not in _ALSO.items()
    ]
    if refused:
        raise UserError(
            f"args: forkwise's trainers cannot follow {', '.join(refused)}. Leave that out; the "
            "manual's page on the trainers lists what takes its place"
        )
    return args


def trainer_config(
    args: SFTConfig | GRPOConfig, settings: Sequence[str], trained: ModelMetadata
) -> schema.Config:
    """Make the settings of a run with one stage. They start from those that the model carries."""
    own = trained.inference
    template = own.template | (getattr(args, "chat_template_kwargs", None) or {})
    base = _Settings(replace(own.threads), own.latency, template)
    base.engine.dtype = "auto" if args.bf16 else "float32"
    base.sharding.recompute = bool(args.activation_checkpointing or args.gradient_checkpointing)
    # TRL's default would cut short the answers that a model was trained to give.
    limit = getattr(args, "max_completion_length", None)
    if limit and limit != GRPOConfig.max_completion_length:
        base.threads.max_tokens = limit
    given = override(base, settings)
    if given.task.train or given.task.test or given.task.validation or given.reward.function:
        raise UserError("a trainer takes its data and its rewards as arguments, not as settings")
    stage = _grpo_stage(args, given) if isinstance(args, GRPOConfig) else _sft_stage(args, given)
    stage.micro_tokens = given.micro_tokens
    config = schema.Config(
        seed=args.seed,
        model=schema.Model("given"),
        stages={STAGE: stage},
        eval=schema.Eval(samples=getattr(args, "num_generations_eval", None) or 1),
        launch=schema.Launch(args.world_size),
        **{key: value for key, value in vars(given).items() if key in vars(schema.Config())},
    )
    check_values(config)
    check_combinations(config)
    return config


def unset_threads(settings: Sequence[str]) -> set[str]:
    """List the keys of `threads` that valid settings leave to be fitted to the traces."""
    given: Any = OmegaConf.to_container(OmegaConf.from_dotlist([*settings]))
    return {f"threads.{key}" for key in asdict(schema.Threads())} - dict(flatten(given)).keys()


def step_count(args: SFTConfig | GRPOConfig, rows: int, rows_per_step: int) -> int:
    epochs = math.ceil(args.num_train_epochs * rows / rows_per_step)
    return args.max_steps if args.max_steps > 0 else max(epochs, 1)


def _sft_stage(args: SFTConfig, given: _Settings) -> schema.Stage:
    size = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    return schema.SftStage("sft", batch_size=size, spawn_share=given.spawn_share)


def _grpo_stage(args: GRPOConfig, given: _Settings) -> schema.Stage:
    assert args.steps_per_generation
    assert args.generation_batch_size
    assert args.num_generations
    minibatches, rest = divmod(args.steps_per_generation, args.gradient_accumulation_steps)
    if rest:
        raise UserError(
            "args: steps_per_generation must be a multiple of gradient_accumulation_steps"
        )
    return schema.GrpoStage(
        "grpo",
        prompts=args.generation_batch_size // args.num_generations,
        rollouts=args.num_generations,
        temperature=args.temperature,
        kl=args.beta,
        plan_weight=given.plan_weight,
        updates=args.num_iterations * minibatches,
        minibatches=minibatches,
        clip_low=args.epsilon,
        clip_high=args.epsilon_high,
        drop_uniform_groups=given.drop_uniform_groups,
        mask_truncated=args.mask_truncated_completions,
    )
