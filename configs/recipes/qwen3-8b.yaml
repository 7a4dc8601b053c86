# Qwen3-8B on competition maths: 8 GPUs of 80 GB, with ZeRO-3, no offload, and rollouts on vLLM.
# It has not run at this size.
#
#   forkwise run qwen3-8b task.train=train.parquet task.test=math500.jsonl
#
# Traces come from task.train, which must hold forked solutions beside the answers: such as
# Multiverse-1K or Parallel-R1's SFT file (docs/importing.md). GRPO takes its problems from the same
# file. With plain solutions, as in MATH's training set, have a teacher mark the threads:
# stages.sft.traces=teacher teacher.url=... teacher.model=...
model:
  name: Qwen/Qwen3-8B
task:
  name: math
retention:
  prose: {text: prose}
threads: {max_width: 8, max_tokens: 8192, join: full}  # imported traces mark no results
stages:
  sft:
    kind: sft
    steps: 300
    batch_size: 32
    learning_rate: 1e-5
    warmup_steps: 15
    decay_share: 0.5
    spawn_share: 1
    micro_tokens: 8192
  grpo:
    kind: grpo
    steps: 300
    prompts: 32
    rollouts: 8
    learning_rate: 1e-6
    warmup_steps: 10
    kl: 0.01
    micro_tokens: 8192
launch: {ranks: 8}
sharding: {zero: 3, recompute: true}
vllm: {mode: colocate, memory_share: 0.6}
