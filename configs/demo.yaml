# CapRL in a few minutes on a CPU: SmolVLM learns to say what is in drawn scenes.
policy: HuggingFaceTB/SmolVLM-256M-Instruct
scorer: google/flan-t5-base
train_data: scenes:train
eval_data: scenes:val
out: runs/demo

steps: 40
images_per_step: 2
group_size: 8
max_new_tokens: 48
max_image_tokens: 64  # one tile, so no image splitting
freeze_vision: true

loss_average: constant  # averaging per caption favours short ones, which here learn less
kl_coef: 0
lr: 2e-5
warmup_steps: 0
schedule: constant

eval_every: 20
save_every: 20
keep_checkpoints: 1
