# Qwen3-32B on competition maths: 8 machines of 8 GPUs of 80 GB, and a vLLM server for the rollouts.
# It has not run at this size.
#
#   forkwise run qwen3-32b task.train=train.parquet task.test=math500.jsonl \
#     vllm.url=http://127.0.0.1:8000 --submit
#
# That port of every machine is an ssh tunnel to the server: see docs/vllm.md.
# In place of Slurm, give launch.hostfile. Traces come from task.train, as in qwen3-8b.
model:
  name: Qwen/Qwen3-32B
task:
  name: math
retention:
  prose: {text: prose}
threads: {max_width: 8, max_tokens: 8192, join: full}  # imported traces mark no results
stages:
  sft:
    kind: sft
    steps: 150
    batch_size: 128
    learning_rate: 1e-5
    warmup_steps: 10
    decay_share: 0.5
    spawn_share: 1
    micro_tokens: 8192
  grpo:
    kind: grpo
    steps: 300
    prompts: 64
    rollouts: 8
    learning_rate: 1e-6
    warmup_steps: 10
    kl: 0.01
    micro_tokens: 8192
launch: {ranks: 64}
slurm: {nodes: 8}
sharding: {zero: 3, recompute: true}
vllm: {mode: server, url: "http://localhost:8000"}
eval: {batch_size: 8}  # for each rank
