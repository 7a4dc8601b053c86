# A tiny model learns a little of three tasks together, and then each in turn. The run prints every
# task's accuracy after every stage.
model:
  scratch: {layers: 3, width: 96, heads: 4, mlp: 192}
tasks:
  powers:
    name: powers
    options: {terms: [1, 3], heavy: [3, 6]}
  search:
    name: search
    options: {walks: [2, 3], deep_share: 0}
  arithmetic:
    name: arithmetic
    options: {quantities: [1, 2], heavy: [2, 3], largest: 7}
threads: {max_depth: 0, max_tokens: 120}
stages:
  base:  # stands for pretraining
    kind: sft
    tasks: [powers, search, arithmetic]
    steps: 500
    optimizer: muon
    learning_rate: 4e-3
    warmup_steps: 50
    decay_share: 0.3
  first: &specialist
    kind: sft
    tasks: [powers]
    steps: 150
    learning_rate: 1.5e-3
    warmup_steps: 10
    decay_share: 0.5
  second: {<<: *specialist, tasks: [search]}
  third: {<<: *specialist, tasks: [arithmetic]}
eval: {problems: 300, batch_size: 150}
