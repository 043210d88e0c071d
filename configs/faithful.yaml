# Our recipe for true, finished captions, on the paper's models and 8 x 80 GB:
#     python train_grpo.py --config faithful --train_data FILE
# All but the reward is caprl.yaml's. The reward was chosen on SmolVLM-256M, and has not been run on these models.
policy: Qwen/Qwen2.5-VL-3B-Instruct
scorer: Qwen/Qwen2.5-3B-Instruct
out: runs/faithful

steps: 586
images_per_step: 128
group_size: 8
max_new_tokens: 2048
max_image_tokens: 1024

# The untrained policy judges each sentence. It is the KL reference too, so it takes no more memory.
reward: belief + 0.5*supported*belief^4 + 0.3*finished*belief^4
questions_per_caption: 4
kl_coef: 0.01

lr: 1e-6
warmup_steps: 20
schedule: cosine

micro_batch_tokens: 16384
checkpointing: true
