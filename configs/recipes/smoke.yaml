# Every kind of stage in seconds, with no network. It proves the installation and learns little.
model:
  scratch: {layers: 2, width: 32, heads: 2, mlp: 64, context: 128}
task:
  name: powers
  options: {terms: [2, 3], heavy: [2, 3]}
threads: {max_width: 4, max_tokens: 48}
stages:
  sft: {kind: sft, steps: 120, batch_size: 8, learning_rate: 1e-2, spawn_share: 0.7}
  grpo: {kind: grpo, steps: 3, prompts: 4, rollouts: 4, learning_rate: 1e-4}
eval: {problems: 16}
