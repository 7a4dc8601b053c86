"""The public trainers: a run's own, built from a model, datasets and one of TRL's configs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase, TrainerCallback
from trl import GRPOConfig, SFTConfig

from forkwise.configs.schema import GrpoStage, InferenceConfig
from forkwise.data.template_arguments import set_template_arguments
from forkwise.data.vocabulary import ModelVocabulary
from forkwise.errors import UserError
from forkwise.launch.trainer_inputs import (
    ModelSource,
    dataset_problems,
    frozen_twin,
    sft_tokens,
    tagged_model,
)
from forkwise.launch.trainer_settings import (
    STAGE,
    checked_arguments,
    passed_on,
    step_count,
    trainer_config,
    unset_threads,
)
from forkwise.models.attention.interface import use_tree_attention
from forkwise.models.context import check_prompts, usable_prompts
from forkwise.models.support import enable_trees
from forkwise.rewards.own import own_reward
from forkwise.rl.callbacks import EpochCallback
from forkwise.rl.distributed.zero import adopt_launcher, set_deepspeed_accelerator
from forkwise.rl.grpo import TreeGRPOTrainer, grpo_config
from forkwise.rl.policy import Policy
from forkwise.rl.rollouts import RolloutWorker
from forkwise.rl.sft import TreeSFTTrainer, sft_config
from forkwise.rl.spec import StageSpec
from forkwise.rl.trainer import TreeTrainer
from forkwise.rl.trl_patches import attention_of
from forkwise.rl.validation import Validation
from forkwise.tasks.registry import load_task

RewardFunction = Callable[..., Any]


class _Setup:
    """The checked settings, the model and the validation problems of either trainer."""

    def __init__(
        self,
        model: ModelSource,
        args: SFTConfig | GRPOConfig,
        eval_dataset: Dataset | None,
        tokenizer: PreTrainedTokenizerBase | None,
        settings: Sequence[str],
    ) -> None:
        if isinstance(settings, str):
            raise UserError(f"settings is a list, such as [{settings!r}]")
        set_deepspeed_accelerator()
        self.tagged = tagged = tagged_model(model, tokenizer)
        self.config = config = trainer_config(args, settings, tagged.metadata)
        set_template_arguments(tagged.vocabulary.tokenizer, config.template)
        tagged.vocabulary = ModelVocabulary(tagged.vocabulary.tokenizer, tagged.vocabulary.ends)
        self.task = load_task(config.task.name, config.task.options, config.reward)
        self.folder = Path(str(args.output_dir))
        self._attention, self._forward = (
            attention_of(tagged.model),
            vars(tagged.model).get("forward"),
        )
        self._validation = []
        if eval_dataset is not None:
            self._validation = dataset_problems(
                eval_dataset, "eval_dataset", self.task, config, gold=True
            )
            check_prompts(self._validation, tagged.model.config, tagged.vocabulary)

    def spec(self, **data: Any) -> StageSpec:
        """Finish the settings, and switch the model to tree attention."""
        config, tagged = self.config, self.tagged
        if config.uses_deepspeed():
            adopt_launcher()
        inference = InferenceConfig(config.threads, config.latency, template=config.template)
        tagged.metadata = replace(tagged.metadata, inference=inference).trained_on([config.task])
        tagged.remember()
        enable_trees(tagged.model)
        data["validation"] = [self._validation]
        return StageSpec.of(config, STAGE, self.folder, self.folder, **data)

    def restore_model(self) -> None:
        """Put back the model's attention, and its `forward`: in a copy, TRL's runs the original."""
        model = self.tagged.model
        model.set_attn_implementation(self._attention)
        vars(model).pop("forward", None)
        if self._forward:
            model.forward = self._forward

    def policy(self, spec: StageSpec) -> Policy:
        return Policy(spec, self.tagged.model, self.tagged.vocabulary, self.tagged.metadata)


class _PublicTrainer(TreeTrainer):
    """Outside `train`, the model has its own attention, so that it works as any other does."""

    _setup: _Setup

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if self.deepspeed is not None:  # a second start would destroy the trained weights' masters
            raise UserError("under DeepSpeed a trainer trains once: go on from a checkpoint")
        if resume_from_checkpoint:
            if self.spec.lora.rank:
                raise UserError("a trainer cannot resume LoRA, whereas `forkwise.run` can")
            self.policy.exact_weights.clear()  # the checkpoint has later ones
        use_tree_attention(self.policy.model)
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._setup.restore_model()

    def evaluate(self, eval_dataset: Any = None, *_: Any, **__: Any) -> dict[str, float]:
        """Have the model answer the problems of `eval_dataset`, and log its scores."""
        if eval_dataset is not None or not self.spec.validation[0]:
            raise UserError(
                "give eval_dataset to the trainer's constructor, or use forkwise.evaluate"
            )
        scores = Validation(self.policy).score()[0]
        metrics = {name.replace("validation/", "eval_"): score for name, score in scores.items()}
        self.policy.model.eval()  # or TRL would log the training metrics with these
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics


class SFTTrainer(_PublicTrainer, TreeSFTTrainer):
    """TRL's `SFTTrainer`, for traces that fork. A model object is trained in place."""

    def __init__(
        self,
        model: ModelSource,
        args: SFTConfig | None = None,
        *,
        train_dataset: Dataset,
        eval_dataset: Dataset | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        callbacks: list[TrainerCallback] | None = None,
        settings: Sequence[str] = (),
    ) -> None:
        args = checked_arguments(args, SFTConfig)
        self._setup = setup = _Setup(model, args, eval_dataset, processing_class, settings)
        config, stage = setup.config, setup.config.stages[STAGE]
        unset = unset_threads(settings)
        unset -= {"threads.join"} if setup.tagged.metadata.tasks else set()
        problems = dataset_problems(train_dataset, "train_dataset", setup.task, config)
        # It holds the file of the tokens open.
        self._tokens = sft_tokens(problems, setup.task, config, setup.tagged, unset, setup.folder)
        traces, left_out = self._tokens.traces(STAGE, config.threads.max_total_tokens)
        left_out.report()
        stage.steps = step_count(args, len(traces), stage.traces_per_step())
        policy = setup.policy(spec := setup.spec(traces=traces))
        own = sft_config(spec, **passed_on(args))
        callbacks = [EpochCallback(len(traces), stage.traces_per_step()), *(callbacks or ())]
        super().__init__(policy, own, eval_dataset=eval_dataset, callbacks=callbacks)
        self._setup.restore_model()


class GRPOTrainer(_PublicTrainer, TreeGRPOTrainer):
    """TRL's `GRPOTrainer`, for rollouts that fork. A model object is trained in place.

    With no `reward_funcs`, the reward is correctness less latency.
    """

    def __init__(
        self,
        model: ModelSource,
        reward_funcs: RewardFunction | Sequence[RewardFunction] | None = None,
        args: GRPOConfig | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *,
        callbacks: list[TrainerCallback] | None = None,
        settings: Sequence[str] = (),
    ) -> None:
        args = checked_arguments(args, GRPOConfig)
        given: Any = reward_funcs or []
        functions = [*given] if isinstance(given, list | tuple) else [given]
        self._setup = setup = _Setup(model, args, eval_dataset, processing_class, settings)
        config, stage, tagged = setup.config, setup.config.stages[STAGE], setup.tagged
        assert isinstance(stage, GrpoStage)
        reward = (
            own_reward(functions, config.reward, args.reward_weights)
            if functions or args.reward_weights
            else None
        )
        rows = dataset_problems(
            train_dataset, "train_dataset", setup.task, config, gold=not functions
        )
        problems, left_out = usable_prompts(
            rows, tagged.model.config, tagged.vocabulary, "train_dataset"
        )
        left_out.report()
        self._has_gold = any(problem.has_gold() for problem in problems)
        stage.steps = step_count(args, len(problems), stage.prompts)
        spec = setup.spec(problems=problems)
        reference = frozen_twin(tagged.model) if spec.needs_reference() else None
        policy = setup.policy(spec)
        worker = RolloutWorker(spec, setup.task, policy.vocabulary, policy.world, reward)
        own = grpo_config(spec, **passed_on(args))
        reference = reference and policy.place(reference)
        callbacks = [EpochCallback(len(problems), stage.prompts), *(callbacks or ())]
        super().__init__(
            policy, reference, worker, own, eval_dataset=eval_dataset, callbacks=callbacks
        )
        self._setup.restore_model()

    def record_metrics(self, metrics: Mapping[str, float]) -> None:
        unknown = () if self._has_gold else ("accuracy",)
        super().record_metrics({key: x for key, x in metrics.items() if key not in unknown})
