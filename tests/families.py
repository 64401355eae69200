"""Tiny models of today's families, with the settings that make each kind of layer appear."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from prefnb.testing import tiny_model

DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 6, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
CONV = {"layer_types": ["conv", "full_attention"]}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_n_groups": 2, "mamba_chunk_size": 16}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 6}
HYBRIDS = {
    "qwen3_5_text": DELTA | LINEAR,
    "qwen3_5_moe_text": DELTA | LINEAR,
    "qwen3_next": DELTA | LINEAR,
    "olmo_hybrid": DELTA | LINEAR,
    "kimi_linear": LATENT
    | LINEAR
    | {"num_key_value_heads": 4, "linear_head_dim": 8, "linear_num_heads": 2, "num_experts_per_tok": 2},
    "lfm2": CONV,
    "lfm2_moe": CONV | {"num_dense_layers": 1},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "granitemoehybrid": MAMBA | LINEAR | {"shared_intermediate_size": 16},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "full_attention", "mlp"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "ssm_state_size": 4,
        "n_groups": 2,
        "chunk_size": 16,
    },
    "zamba2": {
        "layers_block_type": ["linear_attention", "hybrid"],
        "n_mamba_heads": 8,
        "mamba_d_state": 4,
        "chunk_size": 16,
    },
    "mamba2": {"num_heads": 8, "state_size": 4, "n_groups": 2, "chunk_size": 16},
}


def hybrid(name, **config):
    return tiny_model(name, **HYBRIDS[name] | config)


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 28, "patch_size": 14}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_TOWER |= {"num_position_embeddings": 4}
ROPE_3D = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
TEXT = {"vocab_size": 384, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2}
WRAPPERS = {
    "qwen3_5": (DELTA | LINEAR | ROPE_3D | {"partial_rotary_factor": 1.0}, QWEN_TOWER),
    "qwen3_vl": (ROPE_3D, QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "gemma3": ({"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}, TOWER),
    "mistral3": ({"model_type": "mistral"}, TOWER | {"model_type": "pixtral", "head_dim": 8}),
}


def wrapper(name):
    """A language model inside a checkpoint with a vision tower."""
    text, tower = WRAPPERS[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, text_config=TEXT | text, vision_config=dict(tower))
    return AutoModelForImageTextToText.from_config(config).eval()
