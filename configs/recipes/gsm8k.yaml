# SmolLM2-135M-Instruct on GSM8K, sized for a CPU. It shows that a pretrained model and real files
# go through every stage; a model this small solves few of the problems.
#
#   forkwise run gsm8k task.train=train.jsonl task.test=test.jsonl
#
# Both files are in github.com/openai/grade-school-math, under grade_school_math/data.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  name: math
retention:
  prose: {text: prose}
threads: {max_width: 4, max_tokens: 200}
stages:
  sft:
    kind: sft
    steps: 120
    batch_size: 4
    learning_rate: 3e-4
    warmup_steps: 5
    decay_share: 0.5
    # Most GSM8K solutions are one chain of steps. Lean toward those that fork.
    spawn_share: 1
    keep_sequential: 0.1
  grpo:
    kind: grpo
    steps: 4
    prompts: 4
    rollouts: 4
    micro_tokens: 1024
    temperature: 0.7
    learning_rate: 2e-6
eval: {problems: 64, batch_size: 32}
