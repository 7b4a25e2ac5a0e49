"""Tiny random vision models with their processors, and an engine that runs them on stock transformers."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tests.tiny import BOS, EOS, byte_tokenizer

TEXT = {
    **{"hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 6},
    **{"num_key_value_heads": 3, "head_dim": 16, "vocab_size": 272, "initializer_range": 0.1},
    **{"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 0, "max_position_embeddings": 2048},
}
TOWER = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 3}
MARKS = {
    "llava": {"image_token": "<image>"},
    "gemma3": {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"},
    "qwen2_vl": {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "start_token": "<|vision_start|>"},
    "mistral3": {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
}
MARKS["qwen3_vl"] = MARKS["qwen2_vl"]
WRITTEN = {"llava": "<image>", "gemma3": "<boi>", "mistral3": "[IMG]"}
PROCESSORS = {"llava": "Llava", "gemma3": "Gemma3", "qwen2_vl": "Qwen2VL", "qwen3_vl": "Qwen3VL", "mistral3": "Pixtral"}


def _parts(family, ids):
    """The model's config, its image processor, and its processor's own settings."""
    image = ids["image_token"]
    if family == "llava":
        tower = {"model_type": "clip_vision_model", **TOWER, "image_size": 56, "patch_size": 14}
        config = transformers.LlavaConfig(
            text_config={"model_type": "llama", **TEXT}, vision_config=tower, image_token_index=image
        )
        own = {"patch_size": 14, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
        return config, transformers.CLIPImageProcessorPil(size={"shortest_edge": 56}, crop_size=56), own
    if family == "gemma3":
        marks = {"image_token_index": image, "boi_token_index": ids["boi_token"], "eoi_token_index": ids["eoi_token"]}
        tower = {**TOWER, "image_size": 56, "patch_size": 7, "vision_use_head": False}
        config = transformers.Gemma3Config(text_config=TEXT, vision_config=tower, mm_tokens_per_image=16, **marks)
        return config, transformers.Gemma3ImageProcessorPil(size={"height": 56, "width": 56}), {"image_seq_length": 16}
    if family == "mistral3":
        tower = {"model_type": "pixtral", **TOWER, "head_dim": 16, "image_size": 112, "patch_size": 14}
        config = transformers.Mistral3Config(
            text_config={"model_type": "mistral", **TEXT}, vision_config=tower, image_token_index=image
        )
        images = transformers.PixtralImageProcessorPil(size={"longest_edge": 112}, patch_size=14)
        return config, images, {"patch_size": 14, "spatial_merge_size": 2}
    text = {**TEXT, "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [2, 3, 3]}}
    marks = {"image_token_id": image, "video_token_id": ids["video_token"], "vision_start_token_id": ids["start_token"]}
    if family == "qwen2_vl":
        tower = {"depth": 3, "embed_dim": 48, "hidden_size": 96, "num_heads": 3}
        config = transformers.Qwen2VLConfig(text_config=text, vision_config=tower, **marks)
    else:
        tower = {
            "depth": 3,
            "hidden_size": 48,
            "intermediate_size": 96,
            "out_hidden_size": 96,
            "num_heads": 3,
            "patch_size": 14,
        }
        config = transformers.Qwen3VLConfig(
            text_config=text, vision_config={**tower, "deepstack_visual_indexes": [0, 1]}, **marks
        )
    return config, transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 56**2, "longest_edge": 140**2}), {}


def save_vision(folder, family):
    tokenizer, folder = byte_tokenizer(), Path(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": list(MARKS[family].values())})
    config, images, own = _parts(
        family, {name: tokenizer.convert_tokens_to_ids(one) for name, one in MARKS[family].items()}
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and "language_model" not in name and "lm_head" not in name:
                weight.normal_(0, weight[0].numel() ** -0.5)
    model.to(torch.bfloat16).save_pretrained(folder)
    written = WRITTEN.get(family, "<|vision_start|><|image_pad|>")
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% for part in m.content %}"
        f"{{{{ '{written}' if part.type == 'image' else part.text }}}}{{% endfor %}}\n{{% endfor %}}a:"
    )
    tokenizer.save_pretrained(folder)
    images.save_pretrained(folder)
    settings = json.loads((file := folder / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(settings | MARKS[family]))
    (folder / "processor_config.json").write_text(
        json.dumps({"processor_class": f"{PROCESSORS[family]}Processor", **own})
    )
    return str(folder)


def square(image):
    side = max(image.size)
    (padded := Image.new("RGB", (side, side))).paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return padded


def resized_by_torch(image):
    """The kernel that torchvision calls for a bilinear resize, here to the size of the tiny Gemma's tower."""
    values = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].float()
    resized = torch.nn.functional.interpolate(values, (56, 56), mode="bilinear", antialias=True)
    return Image.fromarray(resized[0].permute(1, 2, 0).round().byte().numpy())


class Engine:
    """transformers' own `generate`, with at most one fault."""

    def __init__(self, model, fault=None, shows="logprobs", dtype="bfloat16"):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=getattr(torch, dtype)).eval()
        self.images = transformers.AutoImageProcessor.from_pretrained(model, backend="pil")
        self.fault, self.shows, self.known = fault, shows, {}
        inner = self.model.model
        if fault in ("swapped axes", "flat positions"):
            own = inner.get_rope_index

            def wrong(ids, **named):
                table, deltas = own(ids, **named)
                flat = torch.arange(ids.shape[1]).expand_as(table), 0 * deltas
                return (table[[0, 2, 1]], deltas) if fault == "swapped axes" else flat

            inner.get_rope_index = wrong
        if fault == "tower weight":
            inner.vision_tower.encoder.layers[1].mlp.fc2.weight.data[:8] *= -1
        for layer in inner.vision_tower.encoder.layers if fault == "tower activation" else ():
            layer.mlp.activation_fn = torch.nn.SiLU()
        for merger in inner.visual.deepstack_merger_list if fault == "deepstack" else ():
            merger.register_forward_hook(lambda _part, _given, output: 0 * output)

    def inputs(self, ids, arrays):
        fault, marks = self.fault, torch.tensor([ids]) == self.model.config.image_token_id
        arrays = self.known.setdefault(tuple(ids), arrays) if fault == "cached" else arrays
        images = [Image.fromarray(np.ascontiguousarray(one[..., ::-1] if fault == "bgr" else one)) for one in arrays]
        images = list(map(resized_by_torch, images)) if fault == "another library" else images
        settings = {
            "nearest": {"resample": 0},
            "bilinear": {"resample": 2},
            "imagenet": {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]},
        }.get(fault, {}) | ({"patch_size": 28} if self.model.config.model_type == "mistral3" else {})
        made = dict(
            self.images([list(map(square, images)) if fault == "padded" else images], return_tensors="pt", **settings)
        )
        made.pop("num_crops", None)
        made["pixel_values"] = made["pixel_values"].to(self.model.dtype)
        kinds = {"gemma3": "token_type_ids", "qwen2_vl": "mm_token_type_ids", "qwen3_vl": "mm_token_type_ids"}
        name = None if fault == "causal" else kinds.get(self.model.config.model_type)
        return made | ({name: marks.long()} if name else {})

    @torch.no_grad()
    def generate(self, prompts, steps, images):
        answers = []
        for ids, arrays in zip(prompts, images, strict=True):
            self.model.model.rope_deltas = None
            given = {"input_ids": torch.tensor([ids]), **(self.inputs(ids, arrays) if arrays else {})}
            plain = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
            made = self.model.generate(
                **given, attention_mask=torch.ones(1, len(ids), dtype=torch.long), max_new_tokens=steps, **plain
            )
            logits, answer = torch.cat(made.logits), {"output_ids": made.sequences[0, len(ids) :].tolist()}
            best = logits.float().log_softmax(-1).topk(20)
            answer["top_logprobs"] = [
                dict(zip(*pair, strict=True)) for pair in zip(best.indices.tolist(), best.values.tolist(), strict=True)
            ]
            if self.shows == "cache":
                answer |= {"logits": logits, "kv": [(one.keys[0], one.values[0]) for one in made.cache.layers]}
            answers.append(answer)
        return answers
