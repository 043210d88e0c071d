# Self-critical sequence training (Rennie et al., 2017): a sample must beat the greedy caption.
policy: HuggingFaceTB/SmolVLM-256M-Instruct  # or the cross-entropy warm start, runs/xe/final
scorer: ""
train_data: scenes:train
eval_data: scenes:val
out: runs/scst
instruction: Write a short caption for this image.  # a dense caption scores 0 against short references

reward: cider
advantage: greedy  # or beam
loss_average: token
group_size: 5
steps: 50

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
