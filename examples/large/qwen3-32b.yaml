# GRPO on Qwen3-32B and DAPO-Math, on one node of MI300X or MI355X.
# The file names no layout: the plan chooses it. It has been planned, and has never run.
#
#   rocm-rl plan --config examples/large/qwen3-32b.yaml --target mi300x:8
#   rocm-rl plan --config examples/large/qwen3-32b.yaml --target mi355x:8
#   rocm-rl train --config examples/large/qwen3-32b.yaml

hf_checkpoint: Qwen/Qwen3-32B
prompt_data: hf://datasets/zhuzilin/dapo-math-17k/dapo-math-17k.jsonl
apply_chat_template: true
rollout_shuffle: true
rm_type: dapo

num_rollout: 100
rollout_batch_size: 32
n_samples_per_prompt: 8
rollout_max_response_len: 8192
lr: 1e-6
colocate: true

eval_prompt_data:
  aime: hf://datasets/zhuzilin/aime-2024/aime-2024.jsonl
eval_prompt_prefix: "Work step by step, and end with a line of the form Answer: \\boxed{...}\n\n"
eval_interval: 10
