"""The table of model families in docs/models.md. `python tests/test_families.py` writes it."""

import re
import tempfile
from pathlib import Path

import pytest
import torch
from chats import check_template, stock_templates
from families import hybrid, wrapper
from own_numbers import EXAMPLES, assert_own_numbers, remembering

import prefnb
from prefnb.scoring.scorer import Scorer
from prefnb.testing import tiny_model

PAGE = Path(__file__).parents[1] / "docs/models.md"
TABLE = re.compile(r"\| Family .*\n(\|.*\n)*")
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 6}
EXPERTS = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
CHUNKED = {"attention_chunk_size": 20, "intermediate_size_mlp": 64, "no_rope_layers": [1, 0]}
GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 4}
GEMMA4 |= {"num_kv_shared_layers": 2, "global_head_dim": 8}
GEMMA4 |= {"vocab_size_per_layer_input": 384, "hidden_size_per_layer_input": 8}
JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}

FAMILIES = [  # name, what it has beside attention, how to make it, its type, its settings, and its chat templates
    ("Llama 3", "", tiny_model, "llama", {}, "llama3 llama3_1 llama3_2"),
    ("Llama 4 (text)", "chunked attention, experts", tiny_model, "llama4_text", CHUNKED, ""),
    ("Qwen2.5", "", tiny_model, "qwen2", {}, "qwen2_5"),
    ("Qwen3", "", tiny_model, "qwen3", {}, "qwen3"),
    ("Qwen3-VL", "vision tower", wrapper, "qwen3_vl", {}, "qwen3_vl"),
    ("Qwen3.5", "delta rule, vision tower", wrapper, "qwen3_5", {}, "qwen3_5_think qwen3_5_nothink"),
    ("Qwen3.5 MoE (text)", "delta rule, experts", hybrid, "qwen3_5_moe_text", {}, "qwen3_5_think"),
    ("Qwen3-Next", "delta rule, experts", hybrid, "qwen3_next", {}, "qwen3_coder_next"),
    ("Gemma 3", "sliding window, vision tower", wrapper, "gemma3", {}, "gemma3"),
    ("Gemma 4 (text)", "sliding window, shared keys", tiny_model, "gemma4_text", GEMMA4, "gemma4"),
    ("Mistral 3", "vision tower", wrapper, "mistral3", {}, "mistral_medium_3_5"),
    ("Mistral 7B", "sliding window", tiny_model, "mistral", {"sliding_window": 20}, "mistral mistral_v2 mistral_v3"),
    ("GLM-4.5", "experts", tiny_model, "glm4_moe", EXPERTS, "glm4moe glm4_7"),
    ("gpt-oss", "attention sinks, sliding window, experts", tiny_model, "gpt_oss", {"sliding_window": 20}, "gptoss"),
    (
        "DeepSeek-V3",
        "latent attention, experts",
        tiny_model,
        "deepseek_v3",
        LATENT | EXPERTS | {"num_key_value_heads": 4},
        "deepseekv3",
    ),
    ("Phi-3, Phi-4", "", tiny_model, "phi3", {}, "phi3 phi4"),
    ("LFM2", "convolution", hybrid, "lfm2", {}, "lfm2 lfm2_2_5"),
    ("LFM2-MoE", "convolution, experts", hybrid, "lfm2_moe", {}, "lfm2"),
    ("OLMo Hybrid", "delta rule", hybrid, "olmo_hybrid", {}, ""),
    ("Kimi Linear", "delta rule, latent attention, experts", hybrid, "kimi_linear", {}, ""),
    ("Granite 4", "Mamba-2, experts", hybrid, "granitemoehybrid", {}, ""),
    ("Nemotron-H, Nemotron 3", "Mamba-2", hybrid, "nemotron_h", {}, "nemotron_3_nano"),
    ("Bamba", "Mamba-2", hybrid, "bamba", {}, ""),
    ("Falcon-H1", "Mamba-2", hybrid, "falcon_h1", {}, ""),
    ("Zamba2", "Mamba-2, shared layers", hybrid, "zamba2", {}, ""),
    ("Jamba", "Mamba-1, experts", tiny_model, "jamba", JAMBA, ""),
    ("BLOOM", "ALiBi", tiny_model, "bloom", {}, ""),
]


def row(name, features, make, kind, settings, templates, folder):
    """Save a tiny model of the family, open it by name, and hold it to its own forward pass and its templates."""
    saved = remembering(make(kind, **settings))
    saved.save_pretrained(folder / kind)
    model = prefnb.load_model(folder / kind).eval()
    ids = torch.tensor([[5, 60, 70]])
    assert type(model) is type(saved)
    torch.testing.assert_close(model(input_ids=ids).logits, saved(input_ids=ids).logits)
    scorer = Scorer(model)
    scorer.check()
    assert_own_numbers(model, EXAMPLES[:1], scorer.level, tolerance=1e-4)
    for template in templates.split():
        check_template(template, chats=2)
    shares = "yes" if scorer.keeps_prefixes else "within a micro-batch" if scorer.level == "tree" else "no: padded rows"
    checked = ", ".join(f"`{template}`" for template in templates.split()) or "none at hand"
    return f"| {name} | `{kind}` | {features} | yes | {shares} | {checked} |\n"


def table(folder):
    head = "| Family | `model_type` | Has | Loads by name | Shares prefixes | Template checked |\n" + "|---" * 6 + "|\n"
    return head + "".join(row(*family, folder) for family in FAMILIES)


def test_the_table_of_families_is_what_the_models_do(tmp_path):
    if not stock_templates():
        pytest.skip("the chat templates are read from TRL")
    assert TABLE.search(PAGE.read_text("utf-8"))[0] == table(tmp_path), "run python tests/test_families.py"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        PAGE.write_text(TABLE.sub(lambda _: table(Path(scratch)), PAGE.read_text("utf-8"), count=1), "utf-8")
