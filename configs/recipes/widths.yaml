# The quickstart with terms long enough for two workers to pay. RL fits the policy to its pricing:
#
#   forkwise run widths latency.workers=2 latency.spawn_cost=5
model:
  scratch: {layers: 3, width: 96, heads: 4, mlp: 192}
task:
  name: powers
  options: {heavy: [12, 16]}
threads: {max_width: 4, max_tokens: 230}
# A good width is only a few percent quicker than the next best. This makes that count, while the
# clip keeps a needless spawn on a light problem from outweighing it.
reward: {latency_weight: 3}
stages:
  base:  # learns the arithmetic, with no threads
    kind: sft
    spawn_share: 0
    steps: 400
    optimizer: muon
    learning_rate: 4e-3
    warmup_steps: 50
    decay_share: 0.3
  # It is long, since GRPO shuns a plan that the model carries out less accurately than others.
  sft:  # learns the format, from plans that are chosen at random
    kind: sft
    spawn_share: 0.6
    steps: 1700
    optimizer: muon
    learning_rate: 4e-3
    warmup_steps: 20
    decay_share: 0.5
  grpo:  # learns when to spawn, and how wide
    kind: grpo
    steps: 200
    prompts: 16
    rollouts: 4
    learning_rate: 5e-4
    warmup_steps: 10
    decay_share: 0.3
    kl: 0.1
merge: {method: gcwm}  # its stages share one task, so there is nothing to protect
