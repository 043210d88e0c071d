# Minutes on a CPU: SmolVLM learns to say what is in drawn scenes, truly and to the end.
# The reward is faithful.yaml's. For CapRL's own, add --reward mcq.
policy: HuggingFaceTB/SmolVLM-256M-Instruct
scorer: google/flan-t5-base
train_data: scenes:train
eval_data: scenes:quick  # scenes:val is twice as large
out: runs/demo

steps: 32
images_per_step: 2
group_size: 8
max_new_tokens: 48
max_image_tokens: 64  # one tile, so no image splitting
freeze_vision: true

reward: belief + 0.5*supported*belief^4 + 0.3*finished*belief^4
loss_average: constant  # averaging per caption favours short ones, which here learn less
kl_coef: 0
lr: 4e-5
warmup_steps: 0
schedule: constant

eval_every: 0  # only before and after
save_every: 16
keep_checkpoints: 1
