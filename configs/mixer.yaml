# MIXER (Ranzato et al., 2016): cross-entropy on a shrinking start of the reference, REINFORCE on the rest.
policy: HuggingFaceTB/SmolVLM-256M-Instruct  # or the cross-entropy warm start, runs/xe/final
scorer: ""
train_data: scenes:train
eval_data: scenes:val
out: runs/mixer
instruction: Write a short caption for this image.  # a dense caption scores 0 against short references

reward: cider
advantage: learned
forced_tokens: 24
forced_shrink: 0.75  # 3 tokens in 4 steps, so none is left after 32
baseline_warmup: 20  # short references leave little to sample before this
loss_average: token
group_size: 3
steps: 40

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
