"""The scorer against each model's own forward pass, one text at a time."""

import copy
import logging
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from families import HYBRIDS, hybrid
from own_numbers import EXAMPLES, assert_own_numbers, checkpointed, gradient, make_examples, plain, shaken
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

import prefnb
from prefnb.data.examples import Tokenized
from prefnb.scoring.rewards import make_scorer
from prefnb.scoring.scorer import Scorer
from prefnb.scoring.scores import Scores
from prefnb.testing import tiny_model, tiny_tokenizer

LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 6}
ONE_GROUP = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
TREES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": {"sliding_window": 20},
    "gemma2": {"sliding_window": 20, "attn_logit_softcapping": 0.02, "final_logit_softcapping": 1.5},
    "gemma3_text": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": {"sliding_window": 20},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 0.5},
    "phi": {},
    "opt": {"word_embed_proj_dim": 16},
    "mixtral": {},
    "deepseek_v3": {**LATENT, **ONE_GROUP, "num_key_value_heads": 4},
    "llama4_text": {"attention_chunk_size": 20, "intermediate_size_mlp": 64, "no_rope_layers": [1, 0]},
}
ROWS = {
    "bloom": {},
    "falcon": {"alibi": True},
    "mamba": {},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "roberta": {"is_decoder": True},  # counts positions from after its pad id
}


@pytest.mark.parametrize("name", TREES)
def test_a_transformer_reads_a_tree_and_gives_its_own_numbers(name, caplog):
    assert assert_own_numbers(shaken(tiny_model(name, **TREES[name]))).head.known
    assert not [record for record in caplog.records if record.name == "prefnb"]


@pytest.mark.parametrize("name", ROWS)
def test_other_models_fall_back_and_say_so_once(name, caplog):
    with caplog.at_level(logging.WARNING, "prefnb"):
        assert_own_numbers(shaken(tiny_model(name, **ROWS[name])), level="rows")
    [notice] = [record.getMessage() for record in caplog.records if record.name == "prefnb"]
    assert name in notice and "padded rows" in notice and "\n" not in notice


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_texts_long_enough_for_every_kind_of_block(name):
    window = {"sliding_window": 250} if name != "llama" else {}
    assert_own_numbers(shaken(tiny_model(name, **{**TREES[name], **window})), make_examples(stretch=11))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_leak_too_faint_for_any_tolerance_is_found(dtype):
    model = tiny_model().to(dtype)
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: out + 1e-6 * out.cumsum(1))
    scorer = Scorer(model)
    scorer.check(EXAMPLES)
    assert scorer.level == "rows"


def test_a_fresh_model_that_ignores_its_positions_is_found():
    model = tiny_model()
    model.model.register_forward_pre_hook(lambda _, a, k: (a, {**k, "position_ids": None}), with_kwargs=True)
    assert_own_numbers(model, level="rows")


def test_a_model_that_padding_disturbs_reads_one_answer_at_a_time():
    model = shaken(tiny_model())
    model.model.norm.register_forward_hook(lambda _, args, out: out + out.mean((0, 1)))
    assert_own_numbers(model, level="single")


def test_the_text_model_inside_a_multimodal_one():
    text = tiny_model("gemma3_text", **TREES["gemma3_text"]).config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    assert_own_numbers(shaken(AutoModelForCausalLM.from_config(config).eval()))


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
@pytest.mark.parametrize("limit", [20, 33, 42])  # some texts are exactly this long
def test_a_text_gets_the_rotary_frequencies_of_its_own_length(kind, limit):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 100.0}
    if kind == "longrope":
        rope |= {"original_max_position_embeddings": limit, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    model = shaken(tiny_model(rope_parameters=rope, max_position_embeddings=limit if kind == "dynamic" else 4 * limit))

    def each_afresh(model, examples):  # dynamic scaling remembers the longest text until it sees a short one
        with model.register_forward_pre_hook(lambda *_: model.model(torch.tensor([[5]])) and None):
            return plain(model, examples)

    assert_own_numbers(model, truth=each_afresh)


def test_llama4_temperature_beyond_the_probe():
    assert_own_numbers(shaken(tiny_model("llama4_text", **TREES["llama4_text"], floor_scale=36, attn_scale=2.0)))


def test_a_trainable_bias_after_the_head_gets_its_gradient():
    model = tiny_model()
    model.extra = torch.nn.Parameter(torch.zeros(384))
    model.register_forward_hook(lambda module, args, out: type(out)(logits=out.logits + module.extra))
    assert not assert_own_numbers(shaken(model)).head.known


ADAPTERS = {
    "lora on the head": lambda: peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"]),
    "a copy of the head": lambda: peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"]),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=6),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=6),
}


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("window", [None, 20])
def test_adapters_count_and_can_be_switched_off(adapter, window):
    base = shaken(tiny_model("mistral", sliding_window=window))
    without = plain(base, EXAMPLES)[:, 0]
    model = shaken(peft.get_peft_model(base, ADAPTERS[adapter]()).eval(), 0.2)
    scorer = assert_own_numbers(model)
    assert scorer.head.known and (scorer(EXAMPLES)[:, 0] - without).abs().max() > 0.01
    with model.disable_adapter():
        torch.testing.assert_close(scorer(EXAMPLES)[:, 0], without)


def wide(name="llama"):
    """Large enough for its products to go to oneDNN."""
    sizes = {"n_embd": 256} if name == "gpt2" else {"hidden_size": 256, "intermediate_size": 320, "head_dim": 64}
    return tiny_model(name, **sizes)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_onednn_products_give_the_same_numbers_and_the_same_bits_each_time(name, monkeypatch):
    monkeypatch.setenv("PREFNB_ONEDNN", "1")
    model, examples = wide(name), make_examples(stretch=2)
    scorer = assert_own_numbers(model, examples)
    torch.testing.assert_close(gradient(model, scorer(examples)), gradient(model, scorer(examples)), rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_checkpointed_layers_are_recomputed_on_their_own_tree(name, reentrant, monkeypatch):
    monkeypatch.setenv("PREFNB_ONEDNN", "1")
    found = []
    for model in (wide(name), checkpointed(wide(name), reentrant)):
        scorer = Scorer(model)
        (scorer(make_examples(stretch=2))[:, 0].sum() - scorer(EXAMPLES[1:])[:, 0].sum()).backward()
        found.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*found)


def test_checkpointing_that_would_drop_a_prefix_is_refused():
    model = peft.get_peft_model(tiny_model(), ADAPTERS["prefix"]())
    checkpointed(model.get_base_model())
    with pytest.raises(prefnb.ConfigError, match="gradient_checkpointing=False"):
        Scorer(model)(EXAMPLES)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_in_bf16_the_head_sums_in_fp32(name, weights):
    model = shaken(tiny_model(name, **TREES[name]))
    expected, expected_gradient = plain(model, EXAMPLES), gradient(model, plain(model, EXAMPLES))
    scorer, hidden = Scorer(model.to(weights)), []
    with torch.autocast("cpu", torch.bfloat16, enabled=weights == torch.float32):
        scorer.check(EXAMPLES)
        values = scorer(EXAMPLES)
        with model.model.norm.register_forward_hook(lambda _, args, out: hidden.append(out[0, -1].float())):
            [[last, *_]] = scorer([Tokenized.of([5, 6], [7])])
    assert scorer.level == "tree" and (values[:, 0] - expected[:, 0]).abs().max() < 0.02
    ours, theirs = (torch.cat([g.flatten() for g in each]) for each in (gradient(model, values), expected_gradient))
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
    exact = scorer.head.finish(model.lm_head.weight.bfloat16().float() @ hidden[0].bfloat16().float()).log_softmax(0)[7]
    assert abs(last - exact) < 2e-6


@pytest.mark.parametrize("head", ["tiled", "adapted", "masked words"])
def test_the_entropy_has_its_gradient_and_is_computed_only_on_request(head):
    model = tiny_model("gemma2", vocab_size=5000, final_logit_softcapping=1.5 if head == "tiled" else None)
    model = shaken(peft.get_peft_model(model, ADAPTERS["lora on the head"]()) if head == "adapted" else model, 0.3)
    if head == "masked words":  # a whole tile of the vocabulary
        model.lm_head.bias = torch.nn.Parameter(torch.zeros(5000).index_fill(0, torch.arange(3000, 5000), -torch.inf))
    scorer, examples = Scorer(model.eval()), [Tokenized.of([5, 6, 7], [8, 9, 1])]
    with pytest.raises(prefnb.ConfigError, match="needs"):
        _ = Scores.of(examples, scorer(examples)).entropy
    scorer.needs = ["entropy"]
    scores = Scores.of(examples, scorer(examples))
    logits = model(input_ids=torch.tensor([[5, 6, 7, 8, 9]])).logits[0, 2:]
    expected = torch.distributions.Categorical(logits=logits[:, :3000] if head == "masked words" else logits).entropy()
    assert scores.ids.tolist() == [8, 9, 1]
    torch.testing.assert_close(scores.entropy, expected)
    torch.testing.assert_close(gradient(model, scores.entropy[:, None]), gradient(model, expected[:, None]))


@pytest.mark.parametrize("head", ["capped", "biased", "unknown"])
def test_a_temperature_divides_the_models_final_logits(head):
    model = shaken(tiny_model("gemma2", final_logit_softcapping=1.5 if head == "capped" else None), 0.3)
    change = {"capped": lambda z: z, "biased": lambda z: 2 * z + torch.arange(384) / 99, "unknown": torch.square}[head]
    model.register_forward_hook(lambda module, args, out: type(out)(logits=change(out.logits)))
    scorer = Scorer(model)
    scorer.temperature, scorer.needs = 0.6, ["entropy"]
    ours = scorer([Tokenized.of([5, 6, 7], [8, 9, 1])])[:, [0, 3]]
    choice = torch.distributions.Categorical(logits=model(torch.tensor([[5, 6, 7, 8, 9]])).logits[0, 2:] / 0.6)
    expected = torch.stack([choice.log_prob(torch.tensor([8, 9, 1])), choice.entropy()], 1)
    assert scorer.level == "tree" and scorer.head.known == (head != "unknown")
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(gradient(model, each.sum(1, True)) for each in (ours, expected)), rtol=1e-4, atol=1e-4)


def classifier(name, **config):
    torch.manual_seed(0)
    sizes = (hybrid(name) if name in HYBRIDS else tiny_model(name, **config)).config
    sizes.num_labels, sizes.is_decoder = 1, False
    return shaken(AutoModelForSequenceClassification.from_config(sizes).eval())


def read_at_the_end(examples):
    return [replace(e, scored=tuple(np.arange(len(a)) == len(a) - 1 for a in e.answers)) for e in examples]


@pytest.mark.parametrize(
    ("name", "level"),
    [("llama", "tree"), ("lora", "tree"), ("qwen3_next", "tree"), ("bloom", "rows"), ("bert", "single")],
)
def test_a_classifier_gives_its_own_rewards(name, level):
    model = classifier("llama" if name == "lora" else name)
    if name == "lora":
        model = shaken(peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).eval())
    examples = read_at_the_end(EXAMPLES)
    texts = [torch.tensor([[*e.prompt, *answer]]).long() for e in examples for answer in e.answers if len(answer)]
    expected = torch.cat([model(input_ids=text).logits for text in texts])
    scorer = make_scorer(model)
    with pytest.raises(prefnb.ConfigError, match="needs a language model"):
        scorer(examples)
    scorer.needs = ["reward"]
    ours = scorer(examples)
    assert scorer.level == level and scorer([]).shape == (0, 3)
    torch.testing.assert_close(ours[:, :1], expected)
    torch.testing.assert_close(gradient(model, ours), gradient(model, expected), rtol=1e-4, atol=1e-5)


def test_a_reward_is_read_at_its_place_whatever_the_pad_id():
    model = classifier("llama")
    scorer = make_scorer(model)
    scorer.needs = ["reward"]
    [[reward, *_]] = scorer(read_at_the_end([Tokenized.of([5, 6], [7, model.config.pad_token_id])]))
    assert model.config.pad_token_id == 0
    torch.testing.assert_close(reward, model.score(model.model(torch.tensor([[5, 6, 7, 0]]))[0])[0, -1, 0])


def test_a_head_of_zeros_does_not_blind_the_self_check():
    model = classifier("llama")
    model.score.weight.data.zero_()
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: out + 1e-6 * out.cumsum(1))
    scorer = make_scorer(model)
    scorer.check()
    assert scorer.level == "rows"


def test_the_router_loss_on_request():
    model, example = shaken(tiny_model("mixtral")), Tokenized.of([5, 6, 7], [8, 9, 10, 1])
    scorer = Scorer(model)
    scorer.router_loss = True
    scorer([example])
    torch.testing.assert_close(scorer.aux_loss, model(torch.arange(5, 11)[None], output_router_logits=True).aux_loss)
    assert torch.autograd.grad(scorer.aux_loss, model.model.layers[0].mlp.gate.weight)[0].any()
    scorer([])
    assert scorer.aux_loss == 0

    dense = Scorer(tiny_model())
    dense.router_loss = True
    with pytest.raises(prefnb.ConfigError, match="no router loss"):
        dense([example])


def test_attention_dropout_is_applied_in_training_only():
    scorer = Scorer(shaken(tiny_model(attention_dropout=0.5)).train())
    assert not torch.equal(scorer(EXAMPLES)[:, 0], scorer(EXAMPLES)[:, 0]) and scorer.level == "tree"
    assert torch.equal(scorer.eval()(EXAMPLES)[:, 0], scorer(EXAMPLES)[:, 0])


def test_the_model_is_left_as_it_was_found_even_after_an_error():
    model = checkpointed(tiny_model())
    model.model.layers[1].eval()

    def state():
        modules = [
            {k: copy.copy(v) if isinstance(v, dict) else id(v) for k, v in vars(m).items()} for m in model.modules()
        ]
        return modules, dict(vars(model.config)), [p.grad for p in model.parameters()], torch.get_rng_state().tolist()

    before, scorer = state(), Scorer(model)
    scorer(EXAMPLES)
    with model.model.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        scorer(EXAMPLES)
    assert state() == before


class Largest(TorchDispatchMode):
    """Notes the most elements in any tensor that an operation gives."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            self.elements = max(self.elements, tensor.numel() if isinstance(tensor, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_long_prompt_with_many_answers_needs_no_square_mask(name):
    random = np.random.default_rng(0)
    example = Tokenized.of(random.integers(3, 384, 8192), *random.integers(3, 384, (16, 20)))
    window = {"sliding_window": 512} if name == "mistral" else {}
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    scorer = Scorer(tiny_model(name, max_position_embeddings=9000, **sizes, **window))
    [[batch]] = scorer.plan([example])
    with Largest() as largest:
        scorer(batch.examples)[:, 0].sum().backward()
    assert 8192 < largest.elements < 8192**2 / 30


@pytest.mark.parametrize("adapter", [None, "lora on the head"])
def test_no_logits_are_kept_for_the_backward_pass(adapter):
    model = tiny_model(vocab_size=5000)
    scorer = Scorer(peft.get_peft_model(model, ADAPTERS[adapter]()) if adapter else model)
    scorer.check()
    weights, kept = {p.data_ptr() for p in scorer.parameters()}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        values = scorer(EXAMPLES)
    assert 0 < max(t.numel() for t in kept if t.data_ptr() not in weights) < len(values) * 5000 / 20


@pytest.mark.parametrize("name", ["llama", "bloom"])
@pytest.mark.parametrize(("tokens", "ranks"), [(1, 1), (24, 2), (60, 3), (10_000, 1)])
def test_how_a_step_is_cut_changes_no_score(name, tokens, ranks):
    model = shaken(tiny_model(name))
    scorer, expected = Scorer(model, micro_batch_tokens=tokens), plain(model, EXAMPLES)[:, 0]
    board = torch.full_like(expected, torch.nan)
    for hand in scorer.plan(EXAMPLES, ranks):
        for batch in hand:
            board[batch.slots] = scorer(batch.examples)[:, 0]
    torch.testing.assert_close(board, expected)


def test_score_gives_a_row_for_each_answer_in_input_order(tmp_path):
    model, tokenizer = shaken(tiny_model()), tiny_tokenizer()
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    rows = [
        {"prompt": f"{9 - n} is", "answers": [" blue", " no, green", " four"], "scores": [0, 2, 1]} for n in range(4)
    ]
    with torch.inference_mode():
        table = prefnb.score(model, rows, tokenizer, micro_batch_tokens=8)
    assert list(table.columns) == ["example", "answer", "tokens", "logp"] and len(table) == 12
    for example, answer, tokens, logp in table.itertuples(index=False):
        ids = tokenizer.encode(rows[example]["prompt"]), [*tokenizer.encode(rows[example]["answers"][answer]), 1]
        expected = plain(model, [Tokenized.of(*ids)])[:, 0]
        assert (tokens, logp) == (len(expected), pytest.approx(expected.sum().item(), rel=1e-6))
    assert prefnb.score(tmp_path, rows).logp.tolist() == pytest.approx(table.logp.tolist(), rel=1e-6)
    with pytest.raises(prefnb.ConfigError, match="Did you mean 'columns'"):
        prefnb.score(model, rows, tokenizer, colums={})


def test_score_takes_a_conversation_as_one_answer():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    turns = [{"role": role, "content": "The sky is blue."} for role in ["user", "assistant"] * 2]
    whole = prefnb.score(model, [{"messages": turns}], tokenizer)
    apart = prefnb.score(model, [{"prompt": turns[:n], "completion": [turns[n]]} for n in (1, 3)], tokenizer)
    assert len(whole) == 1 and whole.tokens[0] == apart.tokens.sum()
    assert whole.logp[0] == pytest.approx(apart.logp.sum(), rel=1e-6)
