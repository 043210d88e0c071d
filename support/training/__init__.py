"""What train_grpo.py needs before its first step."""
