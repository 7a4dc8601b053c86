task: {name: "products.py:Products"}
reward: {function: "products.py:reward"}
threads: {max_tokens: 100}
stages:
  sft: {kind: sft, steps: 600, optimizer: muon, learning_rate: 4e-3, decay_share: 0.3}
  grpo: {kind: grpo, steps: 30, learning_rate: 2e-4}
