"""Every key of a user's DeepSpeed configuration is held to the result of one process here, or never passed on."""

import pytest
import torch
from jobs import StopAfter, assert_same, make, rows, run, save_tiny
from ranks import on_ranks

from prefnb import ConfigError, Interrupted, SFTConfig
from prefnb.distributed.zero_config import PASSED_ON, deepspeed_config

SMALL_BUCKETS = {"reduce_bucket_size": 2000, "allgather_bucket_size": 2000}
SWITCHES = ["allgather_partitions", "reduce_scatter", "overlap_comm", "contiguous_gradients"]
ON_CPU = {"device": "cpu", "pin_memory": True}
STAGE_3 = {
    "sub_group_size": 5000,
    "stage3_prefetch_bucket_size": 500,
    "stage3_max_live_parameters": 5000,
    "stage3_max_reuse_distance": 100,
    "stage3_param_persistence_threshold": 40,
    "stage3_model_persistence_threshold": 100,
}
SECTIONS = [
    {"stage": 1, **SMALL_BUCKETS, **dict.fromkeys(SWITCHES, False)},
    {"stage": 2, **SMALL_BUCKETS, **dict.fromkeys(SWITCHES, False)},
    {"stage": 2, **dict.fromkeys(SWITCHES, True), "offload_optimizer": ON_CPU, "round_robin_gradients": True},
    {"stage": 3, **STAGE_3, **SMALL_BUCKETS, **dict.fromkeys(SWITCHES, False)},
    {"stage": 3, **STAGE_3, **dict.fromkeys(SWITCHES, True), "offload_optimizer": ON_CPU, "offload_param": ON_CPU},
]


def paths(section, prefix=""):
    for name, value in section.items():
        yield from paths(value, f"{prefix}{name}.") if isinstance(value, dict) else [prefix + name]


def stopped_and_resumed(model, folder, **settings):
    with pytest.raises(Interrupted):
        make("SFT", model, folder, callbacks=[StopAfter(2)], **settings).train()
    return run("SFT", model, folder, **settings)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), num_hidden_layers=1, intermediate_size=33)


@pytest.fixture(scope="module")
def alone(model, tmp_path_factory):
    return run("SFT", model, tmp_path_factory.mktemp("alone"))


@pytest.mark.parametrize("section", SECTIONS, ids=range(len(SECTIONS)))
def test_the_keys_that_are_passed_on_change_no_result(model, alone, section, tmp_path):
    assert_same(on_ranks(2, stopped_and_resumed, model, tmp_path, deepspeed={"zero_optimization": section})[0], alone)


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_own_bf16_under_its_old_name_saves_what_was_trained(model, alone, stage, tmp_path):
    own = {"zero_optimization": {"stage": stage, "round_robin_gradients": True}, "bfloat16": {"enabled": True}}
    _, weights = on_ranks(2, stopped_and_resumed, model, tmp_path, deepspeed=own, bf16=True)[0]
    torch.testing.assert_close(weights, alone[1], rtol=0.01, atol=5e-3, check_dtype=False)


def test_no_other_key_reaches_deepspeed():
    zero = pytest.importorskip("deepspeed.runtime.zero.config")
    from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config

    tested = {path for section in SECTIONS for path in paths({"zero_optimization": section})} | {"bf16.enabled"}
    assert tested >= PASSED_ON

    def names(kind):
        return {name for own, field in kind.model_fields.items() for name in (own, field.alias or own)}

    given = [({name: 1}, {}) for name in names(zero.DeepSpeedZeroConfig)]
    for kind in (zero.DeepSpeedZeroOffloadOptimizerConfig, zero.DeepSpeedZeroOffloadParamConfig):
        given += [({"offload_optimizer": {"device": "cpu", name: 1}}, {}) for name in names(kind)]
    for section, kind in [
        ("bf16", DeepSpeedBF16Config),
        ("bfloat16", DeepSpeedBF16Config),
        ("fp16", DeepSpeedFP16Config),
    ]:
        given += [({}, {section: {"enabled": True, name: 1}}) for name in names(kind)]
    ours, refused = set(paths(deepspeed_config(SFTConfig(strategy="zero2")))), set()
    for inner, outer in given:
        own = {"zero_optimization": {"stage": 2, **inner}, **outer}
        try:
            passed = deepspeed_config(SFTConfig(deepspeed=own, **{"fp16" if "fp16" in outer else "bf16": True}))
        except ConfigError:
            refused |= set(paths(own))
        else:
            assert set(paths(passed)) <= ours | PASSED_ON | {"bf16.check_grad_overflow"}
    assert {"zero_optimization.zero_quantized_weights", "bfloat16.bf16_optimizer_states"} <= refused


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (True, {"stage": 1}),
        ({"stage": 2, "cpu_offload": True}, {"stage": 2, "offload_optimizer": {"device": "cpu"}}),
        ({"stage": 3, "cpu_offload_params": True}, {"stage": 3, "offload_param": {"device": "cpu"}}),
        ({"stage": 3, "prefetch_bucket_size": 5e6}, {"stage": 3, "stage3_prefetch_bucket_size": 5_000_000}),
        ({"stage": 2, "cpu_offload": False, "offload_param": {"device": "none", "pin_memory": True}}, {"stage": 2}),
    ],
)
def test_old_spellings_mean_what_the_new_ones_do(old, new):
    ours, theirs = (deepspeed_config(SFTConfig(deepspeed={"zero_optimization": each})) for each in (old, new))
    assert ours == theirs


@pytest.mark.parametrize(
    "wrong",
    [
        {"overlap_comm": 2},
        {"overlap_comm": "yes"},
        *({"sub_group_size": size} for size in (0.5, -1, float("inf"), [1])),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused_by_its_key(wrong):
    with pytest.raises(ConfigError, match=f"{next(iter(wrong))} takes"):
        deepspeed_config(SFTConfig(deepspeed={"zero_optimization": {"stage": 2, **wrong}}))


def mixed(model, folder, **settings):
    trainer = make("SFT", model, folder / "types", **settings)
    trainer.evaluate(rows("SFT", 1))
    types = {
        (weight.requires_grad, getattr(weight, "ds_tensor", weight).dtype) for weight in trainer.model.parameters()
    }
    return types, stopped_and_resumed(model, folder, **settings)


@pytest.mark.parametrize(
    "engine",
    [
        {"strategy": "zero1", "adapter": "lora"},
        {"strategy": "zero2", "use_peft": True, "lora_dropout": 0.0, "load_in_4bit": True},
        {"strategy": "zero3", "use_peft": True, "lora_dropout": 0.0},
        {"deepspeed": {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}, "adapter": "lora"},
        {"deepspeed": {"zero_optimization": {"stage": 3, **STAGE_3}, "bf16": {"enabled": True}}, "adapter": "lora"},
    ],
    ids=["zero1", "zero2-4bit", "zero3", "json2", "json3"],
)
def test_frozen_weights_stay_narrow_beside_fp32_ones_that_train(model, engine, tmp_path):
    if "load_in_4bit" in engine:
        pytest.importorskip("bitsandbytes")
    settings = {name: value for name, value in engine.items() if name not in ("strategy", "deepspeed")}
    types, (logged, weights) = mixed(model, tmp_path / "alone", bf16=True, **settings)
    our_types, (our_logged, our_weights) = on_ranks(2, mixed, model, tmp_path / "ranks", bf16=True, **engine)[0]
    assert our_types == types >= {(True, torch.float32), (False, torch.bfloat16)}
    for name in ("loss", "grad_norm"):
        assert [row.get(name, 0) for row in our_logged] == pytest.approx([row.get(name, 0) for row in logged], rel=0.01)
    torch.testing.assert_close(our_weights, weights, rtol=0, atol=3e-4)
