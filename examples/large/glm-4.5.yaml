# GRPO on GLM-4.5 and DAPO-Math, on 8 nodes of MI300X or 6 of MI355X.
# The file names no layout: the plan chooses it. It has been planned, and has never run.
#
#   rocm-rl plan --config examples/large/glm-4.5.yaml --target mi300x:64
#   rocm-rl plan --config examples/large/glm-4.5.yaml --target mi355x:48
#   rocm-rl train --config examples/large/glm-4.5.yaml --target mi355x:48 --ray-address HOST:PORT

hf_checkpoint: zai-org/GLM-4.5
prompt_data: hf://datasets/zhuzilin/dapo-math-17k/dapo-math-17k.jsonl
apply_chat_template: true
rollout_shuffle: true
rm_type: dapo

num_rollout: 100
rollout_batch_size: 48
n_samples_per_prompt: 8
rollout_max_response_len: 8192
lr: 1e-6
async: true  # the engines generate the next rollout while the trainer works on this one
use_rollout_routing_replay: true  # the trainer takes the experts that the engine took
max_actor_ckpt_to_keep: 1  # a checkpoint takes several terabytes

eval_prompt_data:
  aime: hf://datasets/zhuzilin/aime-2024/aime-2024.jsonl
eval_prompt_prefix: "Work step by step, and end with a line of the form Answer: \\boxed{...}\n\n"
eval_interval: 10
