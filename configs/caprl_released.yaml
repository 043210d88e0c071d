# The settings of the CapRL authors' released script, which differ from their paper's. "ours" marks one that we chose.
policy: Qwen/Qwen2.5-VL-3B-Instruct
scorer: Qwen/Qwen2.5-3B-Instruct
out: runs/caprl_released
instruction: Describe this image in detail.  # ours

steps: 586  # ours: one pass over 75,000 images
images_per_step: 128
group_size: 8
max_new_tokens: 4096
max_image_tokens: 1024  # ours
temperature: 1.0

reward: mcq
questions_per_caption: 8  # ours: shuffled, and one draw for the group; the script draws for each caption, unshuffled
advantage: leave_one_out
loss_average: caption  # ours
kl_coef: 0

lr: 1e-6
warmup_steps: 20
schedule: cosine
max_grad_norm: 1.0
freeze_vision: false

micro_batch_tokens: 16384  # ours
sampling_tokens: 560000  # ours: a rank's 16 x 8 captions in one batch
checkpointing: true  # ours
