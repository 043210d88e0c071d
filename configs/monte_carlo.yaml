# Monte-Carlo rollouts (Liu et al., 2017): each span of a caption is credited with the reward of its completions.
policy: HuggingFaceTB/SmolVLM-256M-Instruct  # or the cross-entropy warm start, runs/xe/final
scorer: ""
train_data: scenes:train
eval_data: scenes:val
out: runs/monte_carlo
instruction: Write a short caption for this image.  # a dense caption scores 0 against short references

reward: cider  # the paper also uses bcmr, which needs pycocoevalcap and Java
advantage: monte_carlo  # or q_difference
completions: 3
stride: 6
baseline_warmup: 5
loss_average: token
group_size: 4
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
