# Cross-entropy on reference captions: the supervised baseline, and the warm start of the other methods.
policy: HuggingFaceTB/SmolVLM-256M-Instruct
scorer: ""
train_data: scenes:train
eval_data: scenes:val
out: runs/xe
instruction: Write a short caption for this image.  # a dense caption scores 0 against short references

forced_tokens: 24  # all of them, so nothing is sampled and nothing needs a reward
reward: none
advantage: reinforce
loss_average: token
group_size: 3
steps: 20

images_per_step: 5
max_new_tokens: 24
max_image_tokens: 64
freeze_vision: true
kl_coef: 0
lr: 2e-5
warmup_steps: 0
schedule: constant
eval_every: 25
save_every: 25
keep_checkpoints: 1
