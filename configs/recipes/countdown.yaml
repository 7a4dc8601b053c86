# Countdown at the scale of APR (github.com/Parallel-Reasoning/APR): a model of about 228 million
# parameters from random weights, on 8 GPUs. It has not run at this size.
#
# Traces come from the task's own beam search, on drawn problems. There are 512,000 of them, so
# writing them takes a while before training starts.
model:
  scratch: {layers: 18, width: 1024, heads: 16, mlp: 2752, context: 4096, rope_base: 10000, init_std: 0.02}
task:
  name: countdown
threads: {max_width: 8, max_depth: 2, max_tokens: 2048}
stages:
  sft:
    kind: sft
    steps: 2000
    batch_size: 256
    learning_rate: 6e-4
    warmup_steps: 100
    decay_share: 0.5
    spawn_share: 0.7
    micro_tokens: 16384
  grpo:
    kind: grpo
    steps: 150
    prompts: 64
    rollouts: 8
    learning_rate: 1e-5
    warmup_steps: 10
    kl: 0.01
    micro_tokens: 16384
engine: {cache_tokens: 262144}
launch: {ranks: 8}
sharding: {zero: 1}
merge: {method: gcwm}  # its stages share one task, so there is nothing to protect
vllm: {mode: colocate}
