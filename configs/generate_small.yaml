# For `curate.py generate` with a VLM that runs on a CPU. It writes a whole question only if most of one is begun for it.
model: HuggingFaceTB/SmolVLM-256M-Instruct
max_image_tokens: 64
prompt: Write a multiple-choice question about this image, with choices and the answer.
reply_start: "Question: What is shown in the image?\nChoices:\nA."
replies: 6
max_new_tokens: 56
