# A tiny model from random weights, on a CPU. Only the reward tells it when to spawn.
# The steps are those that examples/reproduce/quickstart_length.py chose on validation problems.
model:
  scratch: {layers: 3, width: 96, heads: 4, mlp: 192}
task:
  name: powers
threads: {max_width: 4, max_tokens: 180}
reward: {latency_weight: 3}  # so that few steps also teach the forks that save little
stages:
  base:  # learns the arithmetic, with no threads
    kind: sft
    spawn_share: 0
    steps: 600
    optimizer: muon
    learning_rate: 4e-3
    warmup_steps: 50
    decay_share: 0.3
  sft:  # learns the format, from plans that are chosen at random
    kind: sft
    spawn_share: 0.5
    steps: 600
    optimizer: muon
    learning_rate: 4e-3
    warmup_steps: 20
    decay_share: 0.5
  grpo:  # learns when to spawn, and how wide
    kind: grpo
    steps: 80
    prompts: 16
    rollouts: 4
    learning_rate: 5e-4
    warmup_steps: 10
    decay_share: 0.3
    kl: 0.1
merge: {method: gcwm}  # its stages share one task, so there is nothing to protect
