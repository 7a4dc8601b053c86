"""Every setting of a run, with its default and its range. `docs/reference.md` describes them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from forkwise.errors import UserError

# No trace may go past these, whatever the settings.
MAX_WIDTH = 256
MAX_DEPTH = 8
_MIN_TOKEN_BUDGET = 8192  # of the default, so that short answers may fork as widely as they like
_VALIDATION_PROBLEMS = 100

ContextMode = Literal["inherit", "isolated"]
Join = Literal["results", "full", "cache"]
MergeMethod = Literal["gcwm-activations", "gcwm-protect", "gcwm", "sum"]
RETIRED_METHODS = ("ties",)  # which stored runs may name
Memory = Literal["all_history", "current_anchor"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]  # of stored weights

AUTO = "auto"
_STEP = {"step": True}  # a number or `auto`; a union in OmegaConf would refuse a whole number


def _within(default: float | None, low: float, high: float = float("inf")) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass
class Run:
    dir: str = ""  # empty: runs/<recipe>
    checkpoint_minutes: float = _within(15.0, 0)
    keep_models: int | None = _within(None, 1)  # of the stages and their merges; with none, all
    reuse: str | None = None  # another run's folder, whose matching first stages are taken
    samples_mb: float = _within(200.0, 0)  # of each stage's stored rollouts


@dataclass
class Scratch:
    """The shape of a Llama-style model that starts from random weights."""

    layers: int = _within(3, 1)
    width: int = _within(96, 2)
    heads: int = _within(4, 1)
    mlp: int = _within(192, 1)
    context: int = _within(512, 16)
    rope_base: float = _within(100.0, 1)
    init_std: float = _within(0.05, 1e-6)


@dataclass
class Model:
    name: str | None = None  # a folder or Hub id; with none, `scratch` applies
    scratch: Scratch = field(default_factory=Scratch)


@dataclass
class Columns:
    """Names of a file's columns, where the usual ones do not apply."""

    question: str | None = None
    answer: str | None = None
    solution: str | None = None
    text: str | None = None
    difficulty: str | None = None
    system: str | None = None
    choices: str | None = None
    reasoning: str | None = None


@dataclass
class TaskConfig:
    name: str = "powers"
    options: dict[str, Any] = field(default_factory=dict)
    train: str | None = None
    test: str | None = None
    validation: str | None = None
    columns: Columns = field(default_factory=Columns)

    def stored_name(self) -> str:
        """The name under which a model folder keeps the options: the same from any directory."""
        return Path(self.name).name


@dataclass
class Retention:
    """What the model should not forget: a text, or else a task's problems."""

    text: str | None = None
    problems: str | None = None  # a file; with none, the task generates them
    task: str = "math"
    options: dict[str, Any] = field(default_factory=dict)
    columns: Columns = field(default_factory=Columns)


@dataclass
class Threads:
    max_width: int = _within(8, 1, MAX_WIDTH)
    max_depth: int = _within(2, 0, MAX_DEPTH)
    max_tokens: int = _within(512, 1)  # on the critical path
    context: ContextMode = "inherit"
    join: Join = "results"
    max_total_tokens: int | None = _within(None, 1)  # sampled and inserted, in all threads

    def token_budget(self) -> int:
        """The most tokens that one tree may hold, beyond its prompt."""
        return self.max_total_tokens or max(2 * self.max_tokens, _MIN_TOKEN_BUDGET)


@dataclass
class Latency:
    """The hardware that an episode runs on. Costs are in decoding steps."""

    workers: int | None = _within(None, 1)  # threads that decode at once; with none, all
    spawn_cost: float = _within(0.0, 0)
    prefill_cost: float = _within(0.0, 0)


@dataclass
class Engine:
    """How a model is run on this machine. A model folder does not store it."""

    dtype: Literal["auto", "float32", "bfloat16"] = "auto"  # auto: bfloat16 on a GPU that has it
    cache_tokens: int = _within(65536, 1, 2**24)  # the size of the KV cache
    compile: bool = True  # on a GPU: CUDA graphs for decoding, flex_attention for training


@dataclass
class Server:
    """An OpenAI-compatible completions server that decodes in place of this machine."""

    url: str | None = None
    model: str | None = None  # its name there; with none, the only one that is served
    key_variable: str | None = None
    concurrency: int = _within(64, 1, 1000)
    retries: int = _within(3, 0)
    timeout: float = _within(120.0, 0.01)  # seconds with no token


@dataclass
class InferenceConfig:
    """The settings that a trained model's user may change."""

    threads: Threads = field(default_factory=Threads)
    latency: Latency = field(default_factory=Latency)
    engine: Engine = field(default_factory=Engine)
    server: Server = field(default_factory=Server)
    template: dict[str, Any] = field(default_factory=dict)  # the chat template's arguments


@dataclass
class Teacher:
    """A model behind an OpenAI-compatible endpoint, which solves problems and marks threads."""

    url: str | None = None
    model: str | None = None
    key_variable: str | None = None  # names the environment variable; a key is never stored
    concurrency: int = _within(8, 1, 256)
    retries: int = _within(6, 0)
    timeout: float = _within(300.0, 0.01)
    max_change: float = _within(0.4, 0, 1)
    cache: str = "~/.cache/forkwise/teacher"
    temperature: float | None = _within(None, 0)  # with none, as with the next two, the server's
    top_p: float | None = _within(None, 1e-6, 1)
    top_k: int | None = _within(None, 1)
    max_tokens: int | None = _within(None, 1)  # of one reply
    attempts: int = _within(2, 1, 64)  # at a problem with no solution, until one is correct
    piece_chars: int = _within(8000, 200)  # the most of a solution that one request rewrites


@dataclass
class Reward:
    latency_weight: float = _within(1.0, 0)
    token_weight: float = _within(0.0, 0)
    function: str | None = None  # the user's own, as file.py:name or module:name
    # These two also apply to the checker of the user's own task.
    timeout: float = _within(300.0, 0.01)  # seconds for one call
    concurrency: int = _within(64, 1, 4096)  # calls side by side, on each rank


@dataclass
class Stage:
    kind: str = ""
    tasks: list[str] = field(default_factory=list)  # keys of `Config.tasks`; with none, `task`
    steps: int = _within(100, 1)
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: float = _within(1e-5, 0)
    warmup_steps: int = _within(0, 0)
    decay_share: float = _within(0.0, 0, 1)
    micro_tokens: int = _within(4096, 1)  # packed tokens in one micro-batch on one rank
    merge_step: Any = field(default=None, metadata=_STEP)  # with none, `merge.step`
    temperature: float = _within(1.0, 0.01)  # of GRPO's rollouts, or of self-training's samples
    eval_every: int = _within(0, 0)  # steps between two scores on validation problems; 0 is never
    keep_best: bool = False  # the stage's model is that of its best validation score

    def traces_per_step(self) -> int:
        raise NotImplementedError

    def episodes_at_once(self, evaluation: "Eval", ranks: int) -> int:
        """The most answers that one rank decodes together while the stage trains."""
        rollouts = self.traces_per_step() // ranks if isinstance(self, GrpoStage) else 0
        return rollouts or (evaluation.batch_size if self.eval_every else 0)


@dataclass
class SftStage(Stage):
    batch_size: int = _within(16, 1)
    traces: Literal["task", "teacher", "self"] = "task"
    spawn_share: float = _within(0.5, 0, 1)
    keep_sequential: float = _within(1.0, 0, 1)
    prompts: int = _within(1000, 1)  # with `samples`, for self-training alone
    samples: int = _within(4, 1)

    def traces_per_step(self) -> int:
        return self.batch_size


@dataclass
class GrpoStage(Stage):
    prompts: int = _within(16, 1)
    rollouts: int = _within(4, 2)
    kl: float = _within(0.1, 0)
    plan_weight: float = _within(0.5, 0)  # of the loss on when to fork, and how wide
    updates: int = _within(1, 1, 64)  # optimizer steps on each batch of rollouts
    minibatches: int = _within(1, 1, 64)  # the parts of a batch, which its updates take in turn
    clip_low: float = _within(0.2, 0, 1)
    clip_high: float | None = _within(None, 0)  # with none, `clip_low`
    drop_uniform_groups: bool = False  # those whose rewards are all equal
    mask_truncated: bool = False

    def traces_per_step(self) -> int:
        return self.prompts * self.rollouts


STAGE_KINDS: dict[str, type[Stage]] = {"sft": SftStage, "grpo": GrpoStage}


@dataclass
class Auto:
    """The search that chooses a merge step of `auto`."""

    steps: list[float] = field(default_factory=lambda: [n / 10 for n in range(3, 11)])
    problems: int = _within(100, 1)  # or passages, of each validation set
    keep: float = _within(0.9, 0, 1)  # of the stage's gain in trace loss or in latency
    accuracy_drop: float = _within(0.01, 0, 1)


@dataclass
class Check:
    """The test that a merge by activations has to pass on held-out problems."""

    problems: int = _within(64, 1)  # of each of the stage's tasks
    keep: float = _within(0.9, 0, 1)  # of the stage's gain in loss, accuracy and latency


@dataclass
class Merge:
    method: MergeMethod = "gcwm-activations"
    strength: float = _within(1.0, 0, 1000)  # of protected inputs, against the stage's
    tokens: int | None = _within(None, 1)  # of each side; with none, by the model's width
    check: Check = field(default_factory=Check)
    memory: Memory = "all_history"
    max_correction: Any = AUTO  # a number, the method's own cap, or none
    step: Any = field(default=1.0, metadata=_STEP)
    auto: Auto = field(default_factory=Auto)

    def __post_init__(self) -> None:
        cap = self.max_correction
        if cap not in (AUTO, None) and not (type(cap) in (int, float) and 0 <= cap < float("inf")):
            wanted = f"{AUTO}, null or a number of at least 0"
            raise UserError(f"merge.max_correction must be {wanted}, not {cap}")


@dataclass
class Benchmark:
    """Problems that a run is scored on, beside those of its own tasks."""

    problems: str | None = None  # a file; with none, the task generates them
    task: str = "math"
    options: dict[str, Any] = field(default_factory=dict)
    columns: Columns = field(default_factory=Columns)
    samples: int | None = _within(None, 1, 1024)  # with none, as with the next three, `eval`'s
    temperature: float | None = _within(None, 0)
    top_p: float | None = _within(None, 1e-6, 1)
    top_k: int | None = _within(None, 0)
    baseline: bool = True  # whether `model.name` answers too, without forks, for the speed-up


@dataclass
class Eval:
    problems: int = _within(500, 1)
    subset: Literal["sample", "first"] = "sample"  # which rows, of a file that has more
    batch_size: int = _within(64, 1)
    samples: int = _within(1, 1, 1024)  # answers to each problem
    temperature: float | None = _within(None, 0)  # with none, 0, or 1 for samples or a filter
    top_p: float = _within(1.0, 1e-6, 1)
    top_k: int = _within(0, 0)  # 0 keeps every token
    validation: int | None = _within(None, 1)  # problems of each task; see `validation_problems`


@dataclass
class Launch:
    ranks: int = _within(1, 1, 2**16)
    hostfile: str | None = None
    port: int = _within(29500, 1, 65535)  # on the first of several machines


@dataclass
class Slurm:
    nodes: int = _within(1, 1)
    hours: float = _within(24.0, 0.1, 10_000)
    warning_minutes: int = _within(20, 2, 1000)  # before the limit, to end a step and save
    partition: str | None = None
    account: str | None = None
    gpus: bool = True  # whether to ask for one GPU for each rank, on a cluster that has any


@dataclass
class Sharding:
    zero: int = _within(0, 0, 3)
    tensor: int = _within(1, 1)
    offload_optimizer: bool = False
    offload_parameters: bool = False
    recompute: bool = False  # activations, in the backward pass
    # The parts of a micro-batch that an MLP takes in turn. Each divides any packed row, as
    # DeepSpeed drops the gradient when a row gives fewer parts than were asked for.
    mlp_tiles: Literal[1, 2, 4, 8, 16, 32] = 1
    deepspeed: str | None = None  # the user's own JSON file


@dataclass
class Lora:
    rank: int = _within(0, 0)  # 0 trains all weights
    alpha: int = _within(32, 1)


@dataclass
class Vllm:
    """Whether vLLM samples GRPO's rollouts. With `mode=none`, forkwise's own engine does."""

    mode: Literal["none", "colocate", "server"] = "none"
    url: str | None = None
    memory_share: float = _within(0.4, 0.01, 1)  # of each GPU, when colocated
    weights: Literal["auto", "nccl", "folder"] = "auto"  # how they reach a server
    timeout: float = _within(600.0, 0.01)  # seconds with no answer, or with no token for anyone


@dataclass
class Wandb:
    mode: Literal["auto", "offline", "online", "disabled"] = "auto"  # auto: WANDB_MODE, or offline
    project: str | None = None  # with none, WANDB_PROJECT, or forkwise
    entity: str | None = None
    artifacts: bool = False  # every stage's model


@dataclass
class Export:
    repo: str | None = None  # on the Hub; a run that names one uploads its final model
    public: bool = False
    gguf: bool = False
    license: str | None = None  # with none, the base model's
    dtype: Dtype = "auto"  # auto: the base model's


@dataclass
class Config:
    seed: int = _within(0, 0, 2**31)
    run: Run = field(default_factory=Run)
    model: Model = field(default_factory=Model)
    template: dict[str, Any] = field(default_factory=dict)  # the chat template's arguments
    task: TaskConfig = field(default_factory=TaskConfig)
    tasks: dict[str, TaskConfig] = field(default_factory=dict)
    retention: dict[str, Retention] = field(default_factory=dict)
    benchmarks: dict[str, Benchmark] = field(default_factory=dict)
    threads: Threads = field(default_factory=Threads)
    latency: Latency = field(default_factory=Latency)
    engine: Engine = field(default_factory=Engine)
    reward: Reward = field(default_factory=Reward)
    teacher: Teacher = field(default_factory=Teacher)
    stages: dict[str, Stage] = field(default_factory=dict)
    merge: Merge = field(default_factory=Merge)
    eval: Eval = field(default_factory=Eval)
    launch: Launch = field(default_factory=Launch)
    slurm: Slurm = field(default_factory=Slurm)
    sharding: Sharding = field(default_factory=Sharding)
    lora: Lora = field(default_factory=Lora)
    vllm: Vllm = field(default_factory=Vllm)
    wandb: Wandb = field(default_factory=Wandb)
    export: Export = field(default_factory=Export)

    def tasks_of(self, stage: str) -> dict[str, TaskConfig]:
        """The tasks that a stage trains on, keyed by the label that their scores go under."""
        named = {label: self.tasks[label] for label in self.stages[stage].tasks}
        return named or {self.task.stored_name(): self.task}

    def all_tasks(self) -> dict[str, TaskConfig]:
        """The tasks of all stages, keyed by label, in the order of their first stage."""
        return {key: task for name in self.stages for key, task in self.tasks_of(name).items()}

    def step_of(self, stage: str) -> float | str:
        own: float | str | None = self.stages[stage].merge_step
        return self.merge.step if own is None else own

    def validation_size(self) -> int:
        """The number of validation problems per set: 0 unless some merge step is `auto`."""
        return self.merge.auto.problems if AUTO in map(self.step_of, self.stages) else 0

    def validation_problems(self, task: TaskConfig) -> int:
        """The number of a task's validation problems.

        `eval_every` alone takes no rows from a training file, so that it changes no weight.
        """
        generates = not task.train and any(stage.eval_every for stage in self.stages.values())
        usual = _VALIDATION_PROBLEMS if task.validation or generates else 0
        return self.eval.validation or self.validation_size() or usual

    def uses_deepspeed(self) -> bool:
        """Whether stages train in worker processes. vLLM needs one, as it takes over a process."""
        asked = self.sharding.zero > 0 or self.sharding.mlp_tiles > 1
        asked = asked or self.sharding.deepspeed is not None
        return asked or self.launch.ranks > 1 or self.vllm.mode != "none"
