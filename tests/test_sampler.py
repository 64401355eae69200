"""The sampler, against each model's own forward pass and transformers' `generate`."""

import contextlib
import copy
import gc
import json
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers
from families import HYBRIDS, LATENT, WRAPPERS, hybrid, wrapper
from jobs import make, save_tiny
from own_numbers import shaken
from second_device import on_second_device, state
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import prefnb
from prefnb.generation.cache import Cache
from prefnb.generation.drawing import Request, SamplingSettings
from prefnb.generation.sampler import Sampler
from prefnb.models.adapters import adapt
from prefnb.models.presets import PRESETS
from prefnb.testing import tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
TEXTS = ["The sky is", "The grass is green. The sky is", "What is two and two?"]
STOPS = list(range(1, 50))  # one word in eight, so that answers end at all lengths


def forking_prompts():
    """A common beginning, forks below it, a prompt inside another, and one that is the beginning and a token."""
    random = np.random.default_rng(0)
    trunk, left, right, a, b, c = (random.integers(50, 300, n).tolist() for n in (7, 5, 2, 9, 3, 1))
    return [np.int32(trunk + rest) for rest in (left + a, right, left + b, left, c, left + a[:4] + b)]


PROMPTS = forking_prompts()


def requests_of(prompts, count):
    return [Request(prompt, stream) for prompt in prompts for stream in range(count)]


def lively(kind="llama", **config):
    """A model whose logits depend much on the text, and whose answers end soon."""
    return with_stops(shaken(tiny_model(kind, **config), 0.1))


def with_stops(model):
    model.generation_config.eos_token_id = STOPS
    return model


@torch.no_grad()
def plain_logits(model, prompt, answer):
    prompt, answer = (torch.tensor(np.array(ids)).long()[None] for ids in (prompt, answer))
    if model.config.is_encoder_decoder:
        return model(input_ids=prompt, labels=answer).logits[0]
    return model(input_ids=torch.cat([prompt, answer], 1), use_cache=False).logits[0, -answer.shape[1] - 1 : -1].float()


def assert_own_scores(model, requests, answers, temperature=1.0, within=2e-4):
    for request, answer in zip(requests, answers, strict=True):
        logps = (plain_logits(model, request.prompt, answer.ids) / temperature).log_softmax(1)
        np.testing.assert_allclose(answer.logps, logps[range(len(logps)), answer.ids.tolist()], atol=within)
        np.testing.assert_allclose(answer.entropies, -(logps.exp() * logps).sum(1), atol=within)


def ids_of(answers):
    return [answer.ids.tolist() for answer in answers]


def notices(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "prefnb"]


@contextlib.contextmanager
def calls_of(model):
    """The number of tokens in each call of the model."""
    calls = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: calls.append(args[0].numel())):
        yield calls


def assert_shares(model, caplog, within=2e-4):
    """In a small cache, so that prompts are read in pieces, answers wait for slots, and the cache shrinks."""
    requests = requests_of(PROMPTS, 2)
    answers = Sampler(model, micro_batch_tokens=8)(requests, SamplingSettings(max_new_tokens=7))
    assert not notices(caplog)
    assert_own_scores(model, requests[1::2], answers[1::2], within=within)


# ---- Models ----

WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "qwen3_moe": {},
    "granite": {"attention_multiplier": 0.9, "logits_scaling": 0.5},
    "mistral": {"sliding_window": 3},
    "gemma2": WINDOW | {"attn_logit_softcapping": 0.1, "final_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gemma4_text": {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 6}
    | {"layer_types": 2 * WINDOW["layer_types"], "vocab_size_per_layer_input": 384, "hidden_size_per_layer_input": 8},
    "gpt_oss": WINDOW,
    "llama4_text": {"attention_chunk_size": 5, "intermediate_size_mlp": 32},
    "deepseek_v3": LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 2},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_transformer_gives_its_own_scores(kind, caplog):
    assert_shares(lively(kind, **FAMILIES[kind]), caplog)


@pytest.mark.parametrize("kind", HYBRIDS)
def test_no_state_of_a_hybrid_leaks_or_is_lost(kind, caplog):
    model = with_stops(shaken(hybrid(kind), 0.1))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # a random model would forget within a few tokens
            parameter.data.fill_(-3.0)
    assert_shares(model, caplog)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_model_with_a_vision_tower_gives_its_own_scores(kind, caplog):
    assert_shares(with_stops(shaken(wrapper(kind), 0.1)), caplog)


@pytest.mark.parametrize("preset", sorted(set(PRESETS) - {"fish"}))
def test_an_adapter_acts_and_no_weight_changes(preset, caplog):
    model = shaken(adapt(lively(), adapter=preset)).eval()
    before, requests = copy.deepcopy(model.state_dict()), requests_of(PROMPTS[:2], 2)
    caplog.clear()
    answers = Sampler(model)(requests, SamplingSettings(max_new_tokens=5))
    learns_prompt = isinstance(model, peft.PeftModel) and model.active_peft_config.is_prompt_learning
    assert len(notices(caplog)) == learns_prompt
    assert_own_scores(model, requests, answers)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("loading", [{"load_in_4bit": True}, {"dtype": "bfloat16"}])
def test_lora_is_never_merged_into_a_rounded_base(loading, tmp_path, caplog):
    base = prefnb.load_model(save_tiny(tmp_path, "qwen2", hidden_size=64, initializer_range=0.1), **loading)
    model = with_stops(shaken(peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear"))).eval())
    before = copy.deepcopy(dict(model.state_dict()))
    caplog.clear()
    assert_shares(model, caplog, within=0.06)
    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)


def test_autocast_rounds_copies_that_follow_the_weights(caplog):
    model, requests, settings = lively(), requests_of(PROMPTS[:2], 2), SamplingSettings(max_new_tokens=4)
    sampler = Sampler(model)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        for _ in range(2):
            assert_own_scores(model, requests, sampler(requests, settings), within=0.05)
            shaken(model, 0.1)
    assert not notices(caplog) and {weight.dtype for weight in model.parameters()} == {torch.float32}


@pytest.mark.parametrize("kind", ["t5", "bart", "bloom", "mamba"])
def test_another_model_falls_back_with_one_line_and_the_same_promises(kind, caplog):
    model, requests = lively(kind), requests_of(PROMPTS[:3], 2)
    model.generation_config.update(no_repeat_ngram_size=1, num_beams=3, suppress_tokens=list(range(50, 300)))
    sampler, settings = Sampler(model), SamplingSettings(max_new_tokens=5, temperature=0.7)
    answers = sampler(requests, settings)
    assert ids_of(sampler(requests[3:4], settings)) == ids_of(answers[3:4])
    assert len(notices(caplog)) == 1 and model.generation_config.num_beams == 3
    assert_own_scores(model, requests, answers, 0.7)


def test_the_self_check_notices_a_layer_that_mixes_rows_and_the_answers_stay_the_same(caplog):
    model, requests, settings = lively(), requests_of(PROMPTS[:2], 3), SamplingSettings(max_new_tokens=6)
    fast = Sampler(model)(requests, settings)
    model.model.rotary_emb.register_forward_pre_hook(  # right for `generate`, and wrong where positions jump
        lambda _, args, kwargs: ((args[0], kwargs["position_ids"][:, :1] + torch.arange(args[0].shape[1])), {}),
        with_kwargs=True,
    )
    assert ids_of(Sampler(model)(requests, settings)) == ids_of(fast)
    assert ["scores differ" in line for line in notices(caplog)] == [True]


def test_a_long_text_does_not_change_the_frequencies_of_a_short_one(caplog):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "factor": 4.0}
    model = lively(rope_parameters=rope | {"original_max_position_embeddings": 18}, max_position_embeddings=72)
    requests = requests_of(PROMPTS[:2], 2)
    assert_own_scores(model, requests, Sampler(model)(requests, SamplingSettings(max_new_tokens=5)))
    assert ["19 tokens or more" in line for line in notices(caplog)] == [True]


# ---- Work and memory ----


@pytest.mark.parametrize("budgets", [{}, {"cache_tokens": 1}, {"cache_tokens": 150}, {"micro_batch_tokens": 3}])
def test_each_distinct_token_is_computed_once_and_no_budget_changes_an_answer(budgets):
    model, requests, settings = lively(), requests_of(PROMPTS, 4), SamplingSettings(max_new_tokens=12)
    sampler = Sampler(model, **budgets)
    alone = sampler(requests[:1], settings)
    with calls_of(model) as calls:
        answers = sampler(requests, settings)
    distinct = {tuple(prompt[: n + 1]) for prompt in PROMPTS for n in range(len(prompt))}
    assert sum(calls) == len(distinct) + sum(len(answer.ids) - 1 for answer in answers)
    assert max(calls) <= budgets.get("micro_batch_tokens", 1024)
    assert ids_of(answers) == ids_of(Sampler(model)(requests[::-1], settings))[::-1]
    assert ids_of(alone) == ids_of(answers[:1])
    for answer in answers:
        assert not np.isin(answer.ids[:-1], STOPS).any()
        assert answer.finished == (answer.ids[-1] in STOPS) and (answer.finished or len(answer.ids) == 12)
    assert len({len(answer.ids) for answer in answers}) > 5


class Largest(TorchDispatchMode):
    """The most numbers in a tensor of keys or values, which have a last side of 6."""

    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.ndim >= 3 and result.shape[-1] == 6:
            self.size = max(self.size, result.numel())
        return result


def test_a_long_beginning_is_never_copied_and_the_cache_keeps_to_its_budget():
    model, trunk = lively(head_dim=6, num_hidden_layers=1, num_key_value_heads=4), list(range(50, 250))
    requests = requests_of([np.int32([*trunk, n, n]) for n in range(300, 308)], 8)
    sampler = Sampler(model, cache_tokens=400)
    with Largest() as largest:
        sampler(requests, SamplingSettings(max_new_tokens=10))
    assert 200 <= largest.size / (4 * 6) < 230


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_the_cache_is_freed_without_a_garbage_collection(kind):
    """A training step needs that memory next."""
    sampler, earlier = Sampler(lively(kind)), [each for each in gc.get_objects() if type(each) is Cache]
    gc.disable()
    try:
        sampler(requests_of(PROMPTS, 2), SamplingSettings(max_new_tokens=3))
        assert sum(type(each) is Cache for each in gc.get_objects()) == len(earlier)
    finally:
        gc.enable()


def test_a_prompt_of_many_tiles_is_read_in_pieces():
    model, long = lively(), np.random.default_rng(0).integers(50, 300, 1500).tolist()
    requests = requests_of([np.int32(long), np.int32([*long[:1300], 60]), np.int32([*long[:200], 61])], 1)
    assert_own_scores(model, requests, Sampler(model)(requests, SamplingSettings(max_new_tokens=3)))


def test_running_out_of_memory_halves_the_budget(caplog):
    model, requests, settings = lively(), requests_of(PROMPTS, 8), SamplingSettings(max_new_tokens=3)
    expected = Sampler(model)(requests, settings)

    def refuse(_, args):
        if args[0].numel() > 32:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(refuse)
    assert ids_of(Sampler(model)(requests, settings)) == ids_of(expected) and "out of memory" in notices(caplog)[0]


# ---- Drawing ----


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize("penalty", [1.0, 1.7])
def test_greedy_answers_are_those_of_generate(kind, penalty):
    model = shaken(tiny_model(kind))
    settings = SamplingSettings(max_new_tokens=12, temperature=0, repetition_penalty=penalty)
    requests = requests_of(PROMPTS[:3], 1)
    answers = Sampler(model, cache_tokens=1)(requests, settings)
    for prompt, answer in zip(PROMPTS, answers, strict=False):
        theirs = model.generate(torch.tensor(prompt).long()[None], max_new_tokens=12, repetition_penalty=penalty)
        assert answer.ids.tolist() == theirs[0, 1 if kind == "t5" else len(prompt) :].tolist()
    assert_own_scores(model, requests, answers)


@pytest.mark.parametrize(
    "chosen", [{}, {"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.2}, {"top_k": 30, "top_p": 0.8, "repetition_penalty": 3.0}]
)
def test_tokens_follow_the_distribution_of_transformers_processors(chosen):
    """And `logps` are over the whole vocabulary at the temperature, whatever the filters keep."""
    model, prompt = lively(), np.arange(3, 150, dtype=np.int32)
    model.generation_config.update(do_sample=True, temperature=0.01, top_k=1, repetition_penalty=9.0)
    settings = SamplingSettings(max_new_tokens=1, temperature=0.25, **chosen)
    answers = Sampler(model)(requests_of([prompt], 2000), settings)
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty),
            transformers.TemperatureLogitsWarper(0.25),
            transformers.TopKLogitsWarper(settings.top_k or 384),
            transformers.TopPLogitsWarper(settings.top_p),
            transformers.MinPLogitsWarper(settings.min_p or 0.0),
        ]
    )
    logits = plain_logits(model, prompt, [0])
    expected = 2000 * processors(torch.tensor(prompt).long()[None], logits.clone()).softmax(1)[0].numpy()
    counts = np.bincount([answer.ids[0] for answer in answers], minlength=384)
    assert (expected > 40).sum() >= 3 and not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 2).all()
    assert_own_scores(model, [Request(prompt)], answers[:1], 0.25)


def test_streams_seeds_prompts_and_steps_have_their_own_random_numbers():
    model, settings = tiny_model(eos_token_id=None), SamplingSettings(max_new_tokens=20, temperature=1e4)
    sampler, before = Sampler(model), torch.get_rng_state()
    ids = np.array([ids_of(sampler(requests_of(PROMPTS[:3], 3), settings, seed)) for seed in (0, 1)]).reshape(18, 20)
    assert ((ids[:, None] == ids).sum(2) - 20 * np.eye(18)).max() <= 2 and min(map(len, map(set, ids))) >= 17
    assert torch.equal(before, torch.get_rng_state())


def test_a_model_in_training_samples_without_dropout_and_is_left_as_it_was():
    model = lively(attention_dropout=0.5).train()
    model.gradient_checkpointing_enable()
    requests, attributes = requests_of(PROMPTS[:1], 2), [set(vars(module)) for module in model.modules()]
    with torch.inference_mode():
        answers = Sampler(model)(requests, SamplingSettings(max_new_tokens=5))
    assert all(module.training for module in model.modules()) and model.is_gradient_checkpointing
    assert attributes == [set(vars(module)) for module in model.modules()]
    assert model.config._attn_implementation == "sdpa"
    assert_own_scores(model.eval(), requests, answers)


# ---- On an accelerator ----


class Graph(TorchDispatchMode):
    """Like a CUDA graph: it records operators without their effects, and replays them on the very same tensors."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.operations, self.undo = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator._schema.is_mutable:
            self.undo.append((args[0], args[0].clone()))
        result = operator(*args, **kwargs or {})
        self.operations.append((operator, args, kwargs or {}, result))
        return result

    def __exit__(self, *error):
        super().__exit__(*error)
        for tensor, value in reversed(self.undo):
            tensor.copy_(value)

    def replay(self):
        Graph.replays += 1
        fresh = {}
        for operator, args, kwargs, recorded in self.operations:
            args, kwargs = tree_map(lambda leaf: fresh.get(id(leaf), leaf), (args, kwargs))
            for old, new in zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor):
                    fresh[id(old)] = new


class Waits(list):
    """The emulator's list of waits, which warns as torch does in its debug mode."""

    mode = 0

    def append(self, wait):
        super().append(wait)
        if self.mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)


def with_graphs():
    stream = mock.Mock()
    functions = {
        "CUDAGraph": Graph,
        "graph": lambda graph, **_: graph,
        "Stream": lambda device: stream,
        "current_stream": lambda: stream,
        "stream": contextlib.nullcontext,
        "get_sync_debug_mode": lambda: state.waits.mode,
        "set_sync_debug_mode": lambda mode: setattr(state.waits, "mode", mode),
    }
    patches = contextlib.ExitStack()
    patches.enter_context(mock.patch.multiple(torch.npu, create=True, **functions))
    patches.enter_context(mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor))
    return patches


def on_device(model, requests, settings, graphs=False, waiting=False):
    state.waits, Graph.replays = Waits(), 0
    if waiting:
        model.model.norm.register_forward_pre_hook(lambda _, args: args[0] * (args[0].sum().item() != 0))
    with with_graphs() if graphs else contextlib.nullcontext():
        sampler = Sampler(model.to("npu"), micro_batch_tokens=8)
        sampler(requests[:1], SamplingSettings(max_new_tokens=1))
        state.waits.clear()
        Graph.replays = 0
        return sampler(requests, settings), len(state.waits), Graph.replays


def test_the_host_does_not_wait_for_each_token():
    model = shaken(tiny_model("mistral", sliding_window=5, num_hidden_layers=1, eos_token_id=None), 0.1)
    requests, settings = requests_of(PROMPTS[:2], 2), SamplingSettings(max_new_tokens=33, top_p=0.9)
    answers, waits, _ = on_second_device(on_device, model, requests, settings)
    assert ids_of(answers) == ids_of(Sampler(model)(requests, settings))
    assert waits == 5 + 1  # after 2, 4, 8, 16 and 32 steps, and for the answers


@pytest.mark.parametrize("waiting", [False, True])
def test_steps_are_replayed_unless_the_model_makes_the_host_wait(waiting):
    model = lively(num_hidden_layers=1) if waiting else with_stops(shaken(hybrid("lfm2"), 0.1))
    requests, settings = requests_of(PROMPTS[:3], 4), SamplingSettings(max_new_tokens=8, repetition_penalty=1.5)
    expected = Sampler(model)(requests, settings)
    answers, _, replays = on_second_device(on_device, model, requests, settings, graphs=True, waiting=waiting)
    assert ids_of(answers) == ids_of(expected) and (replays == 0 if waiting else replays >= 7)


# ---- prefnb.sample ----


def test_sample_takes_texts_conversations_and_files(tmp_path):
    model, chat = lively(), [{"role": "user", "content": "What colour is the sky?"}]
    table = prefnb.sample(model, TEXTS, TOKENIZER, num_generations=2, max_new_tokens=6, temperature=0.8)
    assert list(table.columns) == ["example", "answer", "text", "ids", "logp", "finished"]
    assert table.example.tolist() == [0, 0, 1, 1, 2, 2] and table.answer.tolist() == [0, 1] * 3
    for row in table.itertuples():
        logps = (plain_logits(model, TOKENIZER.encode(TEXTS[row.example]), row.ids) / 0.8).log_softmax(1)
        assert row.logp == pytest.approx(logps[range(len(logps)), row.ids].sum().item(), abs=1e-3)
        assert row.text == TOKENIZER.decode(row.ids[: -1 if row.finished else None], skip_special_tokens=True)

    file = tmp_path / "pairs.jsonl"
    file.write_text("".join(json.dumps({"ask": text, "chosen": " a", "rejected": " b"}) + "\n" for text in TEXTS))
    settings = {"num_generations": 2, "max_new_tokens": 6, "temperature": 0.8}
    assert prefnb.sample(model, file, TOKENIZER, columns={"prompt": "ask"}, **settings).equals(table)

    written = TOKENIZER.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    answered = {"messages": [*chat, {"role": "assistant", "content": "Blue."}]}
    sources = [[written], pd.Series([written]), [chat], [answered], [{"prompt": chat, "answer": "72"}]]
    first, *others = (prefnb.sample(model, source, TOKENIZER, **settings) for source in sources)
    assert all(first.equals(other) for other in others) and prefnb.sample(model, [], TOKENIZER).empty
    with pytest.raises(prefnb.DataError, match="one conversation"):
        prefnb.sample(model, chat, TOKENIZER)


def test_the_ids_are_those_sampled_though_their_text_has_other_tokens():
    table = prefnb.sample(tiny_model(), TEXTS, TOKENIZER, num_generations=2, max_new_tokens=12)
    assert any(TOKENIZER.encode(row.text) != row.ids[: -1 if row.finished else None] for row in table.itertuples())


def test_every_stop_token_of_the_model_the_tokenizer_and_the_template_ends_an_answer():
    model, tokenizer = tiny_model(eos_token_id=[7, 9]), tiny_tokenizer()
    tokenizer.eos_token = "<|pad|>"  # a base model's tokenizer, whose template ends a turn with token 1
    model.lm_head.register_forward_hook(lambda _, args, logits: logits.index_fill(-1, torch.tensor([0, 1, 7, 9]), 5))
    table = prefnb.sample(model, TEXTS[:1], tokenizer, num_generations=40)
    assert table.finished.all() and {ids[-1] for ids in table.ids} == {0, 1, 7, 9}


def test_an_answer_ends_with_the_context_and_a_prompt_that_fills_it_is_refused():
    model = tiny_model("gpt2", n_positions=24)
    table = prefnb.sample(model, TEXTS, TOKENIZER, temperature=0)
    assert [len(TOKENIZER.encode(text)) + len(ids) for text, ids in zip(TEXTS, table.ids, strict=True)] == [24] * 3
    assert not table.finished.any()
    with pytest.raises(prefnb.DataError, match=r"row \d: .* the model has 24 positions"):
        prefnb.sample(model, ["Yes", "The sky is blue. " * 9], TOKENIZER)
    assert len(prefnb.sample(model, ["The sky is blue. " * 9], TOKENIZER, max_length=24, max_new_tokens=4).ids[0]) == 4


@pytest.mark.parametrize(
    "wrong",
    [
        *[{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 0}, {"top_p": 1.5}, {"top_k": 2.5}],
        *[{"min_p": 2}, {"repetition_penalty": 0}, {"num_generations": 0}, {"max_new_tokens": 0}, {"seed": "1"}],
        *[{"micro_batch_tokens": 0}, {"cache_tokens": -1}, {"max_length": 100}, {"num_beams": 2}],
    ],
)
def test_a_wrong_setting_is_refused_by_name(wrong):
    with pytest.raises(prefnb.ConfigError, match=next(iter(wrong))):
        prefnb.sample("no model is loaded", TEXTS, **wrong)


def test_logits_that_are_not_finite_give_no_answers():
    model = tiny_model()
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        prefnb.sample(model, TEXTS, TOKENIZER, max_new_tokens=3, top_p=0.5)


def test_a_trainer_generates_what_sample_gives_for_its_saved_model(tmp_path):
    base = save_tiny(tmp_path / "base", initializer_range=0.2)
    trainer = make("SFT", base, tmp_path / "run", adapter="lora", max_steps=1, learning_rate=0.1)
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    trained, untrained = (
        prefnb.sample(name, TEXTS, temperature=0, max_new_tokens=6) for name in (tmp_path / "saved", base)
    )
    assert trainer.generate(TEXTS, max_new_tokens=6) == trained.text.tolist() != untrained.text.tolist()
