# Countdown from random weights, sized for 2 CPU cores. Six threads race, each from its own pair of
# numbers. Its figures and its sequential twin are in docs/results.md.
model:
  scratch: {layers: 4, width: 128, heads: 4, mlp: 384}
task:
  name: countdown
  # The targets of Ye et al.'s test file, and that of the Game of 24.
  options: {search: meet, excluded_targets: [14, 39, 41, 57, 62, 81, 87, 89, 96, 24]}
threads: {max_width: 6, max_depth: 1, max_tokens: 400, context: isolated}
stages:
  sft:
    kind: sft
    spawn_share: 1
    steps: 7000
    batch_size: 16
    micro_tokens: 8192
    optimizer: muon
    learning_rate: 4e-3
    warmup_steps: 50
    decay_share: 0.6
merge: {method: gcwm}  # it has one stage, so there is nothing to protect
