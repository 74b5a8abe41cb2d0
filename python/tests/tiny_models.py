"""A tiny random model of every transformers architecture that uses the experts hook."""

import dataclasses
import importlib
import re
from pathlib import Path

import torch
import transformers

# Each config takes those of these that it has.
TINY = {
    "vocab_size": 64,
    "vocab_size_per_layer_input": 64,
    "hidden_size": 32,
    "hidden_size_per_layer_input": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "enable_moe_block": True,
    "first_k_dense_replace": 0,
    "num_dense_layers": 0,
    "swiglu_limit": 1.0,  # low enough to clamp
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    **dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "top_k_experts", "moe_topk"), 2),
    **dict.fromkeys(("n_group", "topk_group", "n_groups", "n_shared_experts", "o_groups"), 1),
    **dict.fromkeys(
        (
            "index_n_heads",
            "linear_num_heads",
            "linear_num_key_heads",
            "linear_num_value_heads",
            "mamba_n_heads",
            "mamba_num_heads",
            "swa_num_attention_heads",
            "swa_num_key_value_heads",
        ),
        2,
    ),
    **dict.fromkeys(
        (
            "chunk_size",
            "dense_intermediate_size",
            "intermediate_size",
            "kv_lora_rank",
            "mamba_chunk_size",
            "mamba_d_state",
            "moe_intermediate_size",
            "moe_shared_expert_intermediate_size",
            "o_lora_rank",
            "q_lora_rank",
            "shared_expert_intermediate_size",
            "shared_intermediate_size",
            "ssm_state_size",
        ),
        16,
    ),
}

# The model to build, where it is not the architecture's only ForCausalLM or TextModel.
CLASSES = {
    "diffusion_gemma": ["DiffusionGemmaEncoderTextModel"],
    "ernie4_5_vl_moe": ["Ernie4_5_VLMoeTextModel"],
    "openai_privacy_filter": ["OpenAIPrivacyFilterForTokenClassification"],
    "qwen3_omni_moe": ["Qwen3OmniMoeThinkerTextModel", "Qwen3OmniMoeTalkerModel"],
}

_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
# What an architecture needs beyond TINY, to be consistent and to have an MoE layer.
SETTINGS = {
    "deepseek_ocr2": {"mlp_layer_types": ["sparse", "sparse"]},
    "deepseek_v4": {"mlp_layer_types": ["moe", "moe"]},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [16, 8], "rope_parameters": _SECTIONS},
    "glm4v_moe": {"head_dim": 32, "rope_parameters": _SECTIONS},
    "glm5_next": {"mlp_layer_types": ["sparse", "sparse"]},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen3_omni_moe": {"shared_expert_intermediate_size": 16},
    "zaya": {"num_experts_per_tok": 1},
}


def architectures():
    """(architecture, class name) of each model."""
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        source, name = file.read_text(), file.parent.name
        if "\n@use_experts_implementation" in source:
            found = (re.findall(rf"\nclass (\w+{end})\(", source) for end in ("LM", "TextModel"))
            yield from ((name, model) for model in CLASSES.get(name) or next(filter(None, found)))


def tiny_model(architecture, class_name, **settings):
    module = importlib.import_module(f"transformers.models.{architecture}.modeling_{architecture}")
    model_class = getattr(module, class_name)
    fields = {field.name for field in dataclasses.fields(model_class.config_class)}
    tiny = {name: value for name, value in TINY.items() if name in fields}
    config = model_class.config_class(**tiny | SETTINGS.get(architecture, {}) | settings)
    model = model_class._from_config(config, attn_implementation="eager").eval()
    assert experts_of(model), "the model has no MoE layer"
    with torch.no_grad():
        for experts in experts_of(model):
            for parameter in experts.parameters():
                parameter.normal_(std=0.2)
        # Hyper-connections start with equal streams. The gradients of their mixture then cancel,
        # and rounding in eager's own result reaches the tolerance.
        for name, parameter in model.named_parameters():
            if name.endswith("hc.base"):
                parameter.normal_()
    return model


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "is_concatenated")]
