# Qwen3-1.7B with LoRA on GSM8K: one GPU of 24 GB. It has not run at this size.
#
#   forkwise run lora task.train=train.jsonl task.test=test.jsonl
#
# Traces come from GSM8K's own solutions, whose independent steps become threads. Both files are in
# github.com/openai/grade-school-math, under grade_school_math/data.
model:
  name: Qwen/Qwen3-1.7B
task:
  name: math
retention:
  prose: {text: prose}
threads: {max_width: 4, max_tokens: 512}
stages:
  sft:
    kind: sft
    steps: 400
    batch_size: 16
    learning_rate: 2e-4
    warmup_steps: 20
    decay_share: 0.5
    spawn_share: 1
    keep_sequential: 0.5
    micro_tokens: 2048
  grpo:
    kind: grpo
    steps: 200
    prompts: 8
    rollouts: 8
    learning_rate: 1e-5
    warmup_steps: 10
    kl: 0.02
    micro_tokens: 2048
lora: {rank: 32, alpha: 64}
sharding: {recompute: true}
vllm: {mode: colocate}
