# The baseline that CapRL is compared with: a VLM sees the image and the caption, and its score is the reward.
policy: HuggingFaceTB/SmolVLM-256M-Instruct
scorer: google/flan-t5-base  # for held-out accuracy only
train_data: scenes:train
eval_data: scenes:val
out: runs/judge

reward: judge
judge: HuggingFaceTB/SmolVLM-256M-Instruct
judge_prompt: "Caption: {caption}\nHow accurate and complete is this caption of the image? Give a score from 1 to 5."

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
