# SmolLM2-135M-Instruct learns to write parallel tool calls in threads, sized for 2 CPU cores:
#
#   forkwise run calls task.train=rows.jsonl
#
# Its sequential twin is the same command with threads.max_width=1.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  name: calls
retention:
  prose: {text: prose}
# The parent writes nothing after the join, so it need not read the results a second time.
threads: {max_width: 8, max_depth: 1, max_tokens: 300, join: cache}
stages:
  # Most of the work is to learn the calls. Without threads that takes fewer tokens, and the twin
  # can take this stage over with `run.reuse`.
  sft:
    kind: sft
    steps: 540
    batch_size: 8
    learning_rate: 2e-4
    warmup_steps: 20
    decay_share: 0.7
    spawn_share: 0
  threads:
    kind: sft
    steps: 270
    batch_size: 6
    learning_rate: 1e-4
    warmup_steps: 10
    decay_share: 0.8
    spawn_share: 0.9
  grpo:
    kind: grpo
    steps: 15
    prompts: 6
    rollouts: 4
    micro_tokens: 1024
    learning_rate: 1e-5
    warmup_steps: 2
    decay_share: 0.3
    kl: 0.02
eval: {problems: 200}
