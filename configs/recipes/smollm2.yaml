# SmolLM2-135M-Instruct on sums in plain English. Its figures are in docs/results.md.
# It is sized for 2 CPU cores. Its sequential twin is the same command with threads.max_width=1.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  name: arithmetic
  # With the default counts, a short SFT leaves the model slipping about once in each trace.
  options: {quantities: [2, 4], heavy: [4, 4], largest: 5, approaches_share: 0}
retention:
  prose: {text: prose}
threads: {max_width: 4, max_depth: 1, max_tokens: 300}
stages:
  sft:  # 40% of the traces are sequential, and the others have a random width and grouping
    kind: sft
    steps: 280
    batch_size: 4
    learning_rate: 1.5e-4
    warmup_steps: 5
    decay_share: 0.6
    spawn_share: 0.6
  grpo:
    kind: grpo
    steps: 20
    prompts: 4
    rollouts: 4
    micro_tokens: 1024
    learning_rate: 1e-5
    warmup_steps: 2
    decay_share: 0.3
    temperature: 0.7
    kl: 0.02
eval: {problems: 200}
