"""SmolVLM-256M with fewer tiles a picture, as a folder for transformers and as the two files that llama.cpp loads."""

import json
import shutil

import gguf
from filelock import FileLock
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from tests.llama_server import TOOLS
from tools.write_gguf import write_gguf

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_FILES = ("config.json", "model.safetensors", "preprocessor_config.json", "processor_config.json", "chat_template.json")
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json")


def with_tiles(across):
    """By default its processor scales any picture up to four tiles across, which is slow on a CPU."""
    folder = TOOLS / "models" / f"smolvlm-{across}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "done").exists():
            for name in (*_FILES, *_TOKENIZER):
                shutil.copy(hf_hub_download(SMOLVLM, name), folder / name)
            settings = json.loads((file := folder / "preprocessor_config.json").read_text())
            file.write_text(
                json.dumps(settings | {"do_image_splitting": across > 1, "size": {"longest_edge": 512 * across}})
            )
            (folder / "done").touch()
    return folder


def as_gguf():
    """The language model's file, and the vision tower's."""
    source = with_tiles(2)
    text, tower = (source.with_name(f"smolvlm-{name}.gguf") for name in ("text", "tower"))
    with FileLock(text.with_suffix(".lock")):
        config, weights = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
        if not text.exists():
            _write_text(source, config, weights, text)
        if not tower.exists():
            _write_tower(config, json.loads((source / "preprocessor_config.json").read_text()), weights, tower)
    return text, tower


def _write_text(source, config, weights, out):
    (folder := source.with_name("smolvlm-text")).mkdir(exist_ok=True)
    for name in _TOKENIZER:
        shutil.copy(source / name, folder / name)
    (folder / "config.json").write_text(json.dumps(config["text_config"] | {"model_type": "llama"}))
    own = {
        name.replace("text_model.", ""): one
        for name, one in weights.items()
        if "text_model" in name or "lm_head" in name
    }
    save_file(own, folder / "model.safetensors")
    write_gguf(out, model=folder)
    shutil.rmtree(folder)


def _write_tower(config, settings, weights, out):
    vision, writer = config["vision_config"], gguf.GGUFWriter(out, "clip")
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_preproc_image_size(settings["size"]["longest_edge"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(768)
    writer.add_vision_feed_forward_length(3072)
    writer.add_vision_block_count(12)
    writer.add_vision_head_count(12)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_mean(settings["image_mean"])
    writer.add_vision_image_std(settings["image_std"])
    writer.add_vision_use_gelu(True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 12)
    for name, weight in weights.items():
        if "vision_model" in name or "connector" in name:
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
