# A context of 80 tokens, too short to work out the larger sums in sequence. Threads have contexts
# of their own, and the parent reads only their results. The sequential twin: threads.max_width=1.
model:
  scratch: {layers: 3, width: 96, heads: 4, mlp: 192, context: 80}
task:
  name: powers
threads: {max_width: 4, max_tokens: 180}
stages:
  sft:  # traces that overflow are dropped, so long problems are seen with threads alone
    kind: sft
    spawn_share: 0.7
    steps: 1400
    optimizer: muon
    learning_rate: 4e-3
    warmup_steps: 50
    decay_share: 0.4
  grpo:
    kind: grpo
    steps: 40
    learning_rate: 3e-4
    warmup_steps: 10
    decay_share: 0.5
merge: {method: gcwm}  # its stages share one task, so there is nothing to protect
