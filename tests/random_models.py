"""Models of the real classes with random weights, and processors built here, so that nothing is downloaded.

Tiny ones serve the tests. Those of the paper's true shapes serve the GPU benchmark.
"""

from itertools import chain, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from support import hardware
from support.readers import scenes

QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_TOKENS += ["<|image_pad|>", "<|video_pad|>"]
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CAUSAL = ("qwen2", "qwen3", "llama", "mistral")
TINY_TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.1}
TINY_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2}
TRUE_TEXT = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36}
TRUE_TEXT |= {"num_attention_heads": 16, "num_key_value_heads": 2}


def one_token_a_word() -> models.BPE:
    """So that a random caption has the same length for the scorer, whose tokenizer transformers rebuilds as BPE."""
    spellings = chain.from_iterable(product(ascii_lowercase, repeat=length) for length in range(1, 5))
    words = ["Ġ" + "".join(letters) for letters in islice(spellings, 151_300)]  # Ġ is a space
    words += ["Caption", "Question", "Choices", "Answer", "Ġwith", "Ġletter", "assistant"]
    pieces = dict.fromkeys(word[:end] for word in words for end in range(2, len(word) + 1))
    vocabulary = [*pieces, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = [(piece[:-1], piece[-1]) for piece in pieces]
    return models.BPE({token: index for index, token in enumerate(vocabulary)}, merges)


def build_tokenizer(special: list[str], true_size: bool, **names: Any) -> Any:
    core = Tokenizer(one_token_a_word() if true_size else models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if not true_size:  # real merges, among them " A" and "\n\n"
        corpus = [f"Caption: {fact[0]}\n\nQuestion: {fact[1]} A B C D\n\n" for fact in scenes.stated_facts(50)]
        corpus += ["Yes", "No", " Yes", " No"] * 50
        trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
        trainer.show_progress = False
        core.train_from_iterator(corpus, trainer)
    core.add_special_tokens(special)
    if "</s>" in special:
        core.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", core.token_to_id("</s>"))])
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **names)


def qwen(family: str, true_size: bool) -> tuple[Any, Any]:
    tokenizer = build_tokenizer(QWEN_TOKENS, true_size, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    end_of_text, _, end_of_turn, *vision_ids = tokenizer.convert_tokens_to_ids(QWEN_TOKENS)
    text: dict[str, Any] = dict(TRUE_TEXT if true_size else TINY_TEXT, eos_token_id=[end_of_turn, end_of_text])
    text |= {"vocab_size": 151_936 if true_size else len(tokenizer) + 15, "bos_token_id": None, "rms_norm_eps": 1e-6}
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": 1e6 if true_size else 100.0}
    if family in CAUSAL:
        tokenizer.chat_template = TEMPLATE
        return hf.AutoConfig.for_model(family, **text, rope_parameters=rope, tie_word_embeddings=True), tokenizer

    text["rope_parameters"] = rope | {"mrope_section": [16, 24, 24] if true_size else [4, 2, 2]}
    names = ("vision_start", "vision_end", "image", "video")
    shared = {f"{name}_token_id": token for name, token in zip(names, vision_ids)} | {"tie_word_embeddings": True}
    vision: dict[str, Any] = {"depth": 2, "hidden_size": 32, "intermediate_size": 44, "num_heads": 2}
    vision |= {"out_hidden_size": text["hidden_size"], "initializer_range": 0.1}
    size = {"shortest_edge": 56 * 56, "longest_edge": 16_384 * 28 * 28}
    parts = {"tokenizer": tokenizer, "chat_template": TEMPLATE.replace("IMAGE", QWEN_IMAGE)}
    if family == "qwen2_vl":
        vision = {"depth": 2, "embed_dim": 32, "num_heads": 2, "hidden_size": text["hidden_size"]}
        images, videos = hf.Qwen2VLImageProcessor(size=size), hf.Qwen2VLVideoProcessor()
        processor = hf.Qwen2VLProcessor(image_processor=images, video_processor=videos, **parts)
        return hf.Qwen2VLConfig(text_config=text, vision_config=vision, **shared), processor
    if family == "qwen2_5_vl":
        vision |= {"window_size": 56, "fullatt_block_indexes": [1]}
        if true_size:
            vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
            vision |= {"out_hidden_size": 2048, "window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31]}
        images, videos = hf.Qwen2VLImageProcessor(size=size), hf.Qwen2VLVideoProcessor()
        processor = hf.Qwen2_5_VLProcessor(image_processor=images, video_processor=videos, **parts)
        return hf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **shared), processor
    text["head_dim"], vision["num_position_embeddings"] = 16, 64
    images, videos = hf.Qwen2VLImageProcessor(size=size, patch_size=16), hf.Qwen3VLVideoProcessor()
    processor = hf.Qwen3VLProcessor(image_processor=images, video_processor=videos, **parts)
    if family == "qwen3_5":  # has recurrent layers
        text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4}
        text |= {"linear_num_key_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
        text["rope_parameters"] = rope | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
        return hf.Qwen3_5Config(text_config=text, vision_config=vision, **shared), processor
    vision["deepstack_visual_indexes"] = [0, 1]
    return hf.Qwen3VLConfig(text_config=text, vision_config=vision, **shared), processor


def llama_based(family: str) -> tuple[Any, Any]:
    special = [*QWEN_TOKENS[:3], "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer = build_tokenizer(special, False, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 32, "patch_size": 8}
    parts = {"tokenizer": tokenizer, "chat_template": TEMPLATE.replace("IMAGE", "<image>")}
    if family != "llava":
        images = hf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        processor = hf.Idefics3Processor(image_processor=images, image_seq_len=4, **parts)
    else:
        images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
        extra = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        processor = hf.LlavaProcessor(image_processor=images, **extra, **parts)
    text = TINY_TEXT | {"model_type": "llama", "vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    ids = {"image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "pad_token_id": tokenizer.pad_token_id}
    if family != "llava":
        return hf.AutoConfig.for_model(family, text_config=text, vision_config=vision, scale_factor=2, **ids), processor
    vision_config = hf.CLIPVisionConfig(**vision)
    return hf.LlavaConfig(
        text_config=text, vision_config=vision_config, image_token_index=ids["image_token_id"]
    ), processor


def gemma3() -> tuple[Any, Any]:
    """Its image tokens see each other both ways, and its first layer's window is shorter than a prompt."""
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    names = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "extra_special_tokens": marks}
    tokenizer = build_tokenizer([*QWEN_TOKENS[:3], *marks.values()], False, **names)
    images = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    processor = hf.Gemma3Processor(images, tokenizer, TEMPLATE.replace("IMAGE", marks["boi_token"]), image_seq_length=4)
    text = TINY_TEXT | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "head_dim": 16}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 32, "patch_size": 8, "vision_use_head": False}
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in marks.items()}
    return hf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4, **ids), processor


def save_random_model(family: str, folder: Path, true_size: bool = False) -> str:
    torch.manual_seed(0)
    loader = hf.AutoModelForCausalLM if family in CAUSAL else hf.AutoModelForImageTextToText
    if family == "t5":
        processor = build_tokenizer(["<pad>", "</s>"], False, eos_token="</s>", pad_token="<pad>", model_max_length=512)
        ids = {"pad_token_id": processor.pad_token_id, "decoder_start_token_id": processor.pad_token_id}
        shape = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "vocab_size": len(processor)}
        config = hf.T5Config(**shape, **ids, eos_token_id=processor.eos_token_id, feed_forward_proj="gated-gelu")
        loader = hf.AutoModelForSeq2SeqLM
    elif family == "gemma3":
        config, processor = gemma3()
    elif family == "dinov2":
        config = hf.Dinov2Config(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=56)
        processor = hf.BitImageProcessor(size={"shortest_edge": 56}, crop_size={"height": 56, "width": 56})
        loader = hf.AutoModel
    else:
        config, processor = qwen(family, true_size) if family in CAUSAL or "qwen" in family else llama_based(family)
    with hardware.device() if true_size else torch.device("cpu"):
        model = loader.from_config(config, dtype=torch.bfloat16 if true_size else torch.float32)
    if family == "gemma3":  # it starts at zero, which would hide the image
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
