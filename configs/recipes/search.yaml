# A tiny model learns to search with races, two deep where the goal lies behind a door.
# Its sequential twin is the same command with threads.max_width=1.
model:
  scratch: {layers: 3, width: 96, heads: 4, mlp: 192}
task:
  name: search
threads: {max_width: 4, max_depth: 2, max_tokens: 240}
stages:
  sft:  # half of the traces are sequential
    kind: sft
    spawn_share: 0.5
    steps: 2000
    optimizer: muon
    learning_rate: 4e-3
    warmup_steps: 50
    decay_share: 0.4
  grpo:
    kind: grpo
    steps: 120
    prompts: 16
    rollouts: 4
    learning_rate: 5e-4
    warmup_steps: 10
    decay_share: 0.5
    kl: 0.1
merge: {method: gcwm}  # its stages share one task, so there is nothing to protect
