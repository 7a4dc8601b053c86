# ThreadWeaver's setting (arXiv 2512.07843): Qwen3-8B with answers of 32,768 tokens, on 8 GPUs of
# 80 GB, with rollouts on vLLM. It has not run at this size.
#
#   forkwise run threadweaver tasks.traces.train=traces.parquet \
#     tasks.samples.train=problems.parquet tasks.rl.train=problems.parquet tasks.rl.test=aime24.jsonl
#
# Each stage has a file of its own. `traces` holds about a thousand forked solutions
# (docs/importing.md), and the other two need only questions and answers. The rates and GRPO's batch
# are the paper's, and the step counts are starting points. Each batch makes one update, so the
# paper's clipping has nothing to act on; docs/rl.md says how to make several.
model:
  name: Qwen/Qwen3-8B
tasks:
  traces: {name: math}
  samples: {name: math}
  rl: {name: math}
threads: {max_width: 8, max_depth: 1, max_tokens: 32768, join: full}
stages:
  sft:
    kind: sft
    tasks: [traces]
    steps: 240
    batch_size: 16
    learning_rate: 1e-5
    warmup_steps: 12
    decay_share: 0.5
    spawn_share: 1
    micro_tokens: 32768
  self:
    kind: sft
    tasks: [samples]
    traces: self
    prompts: 12000
    samples: 2
    steps: 250
    batch_size: 64
    learning_rate: 1e-5
    warmup_steps: 12
    decay_share: 0.5
    micro_tokens: 32768
  grpo:
    kind: grpo
    tasks: [rl]
    steps: 300
    prompts: 128
    rollouts: 8
    learning_rate: 1e-6
    kl: 0
    micro_tokens: 32768
eval: {problems: 100, batch_size: 128}
launch: {ranks: 8}
slurm: {warning_minutes: 120}  # a GRPO step may take over an hour
sharding: {zero: 3, recompute: true}
vllm: {mode: colocate, memory_share: 0.65}
