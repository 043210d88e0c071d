# The recipe of the CapRL paper, for 8 x 80 GB:  python train_grpo.py --config caprl --train_data FILE
# "script" marks a value from the authors' released script, and "ours" one that we chose.
policy: Qwen/Qwen2.5-VL-3B-Instruct
scorer: Qwen/Qwen2.5-3B-Instruct
out: runs/caprl
instruction: Describe this image in detail.  # ours

steps: 586  # ours: one pass over 75,000 images
images_per_step: 128  # script
group_size: 8  # script
max_new_tokens: 2048  # ours
max_image_tokens: 1024  # ours
temperature: 1.0  # script

reward: mcq
questions_per_caption: 4  # the best of the paper's 1, 2, 4 and 8
advantage: group
loss_average: caption
kl_coef: 0.01  # ours: the paper has a KL penalty, but we have not seen its coefficient
clip_low: 0.2  # ours
clip_high: 0.2  # ours

lr: 1e-6  # script, as are the next four
warmup_steps: 20
schedule: cosine
max_grad_norm: 1.0
freeze_vision: false

micro_batch_tokens: 16384  # ours, as is the next; docs/multi_gpu.md has the memory table
checkpointing: true
