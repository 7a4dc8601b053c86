# SmolLM2-135M-Instruct on public data, sized for a CPU: SFT on imported parallel traces, then GRPO
# on other problems. The join and the limits are left out, and so are fitted to the traces.
#
#   forkwise run imported tasks.traces.train=sft.parquet tasks.problems.train=dapo.parquet \
#     tasks.problems.test=math500.jsonl
#
# Parallel-R1's SFT file and DAPO-Math are such files. A model this small solves few problems.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
tasks:
  traces: {name: math}
  problems: {name: math}
stages:
  sft:
    kind: sft
    tasks: [traces]
    steps: 40
    batch_size: 4
    learning_rate: 3e-4
    warmup_steps: 5
    decay_share: 0.5
    micro_tokens: 1024
  grpo:
    kind: grpo
    tasks: [problems]
    steps: 3
    prompts: 4
    rollouts: 4
    micro_tokens: 1024
    temperature: 0.7
    learning_rate: 2e-6
eval: {problems: 32, batch_size: 32}
