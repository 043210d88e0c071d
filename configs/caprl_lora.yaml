# The paper's models on one 24 GB card, by LoRA. Its memory is computed, not measured: see docs/multi_gpu.md.
policy: Qwen/Qwen2.5-VL-3B-Instruct
scorer: Qwen/Qwen2.5-3B-Instruct
out: runs/caprl_lora

steps: 1000
images_per_step: 8
group_size: 8
max_new_tokens: 1024
questions_per_caption: 4

lora_rank: 16
lr: 1e-5  # untuned: ten times the full recipe's

checkpointing: true
micro_batch_tokens: 6144
sampling_tokens: 80000
