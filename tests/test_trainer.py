"""A user's own method, written against public names, gives the update of a plain PyTorch loop."""

import math

import pytest
import torch
from preferences import PAIRS, flat, gap, one_step, policy, reference, tokenizer
from ranks import on_ranks
from torch.nn.functional import logsigmoid

import prefnb
from prefnb import ConfigError, DataError, Objective, PairLoss

ROWS = [
    {"prompt": row["prompt"], "completion": row["chosen"], "weight": weight, "topic": topic}
    for row, weight, topic in zip(PAIRS, [1, 0.25, 3, 0, 2], "ababb", strict=True)
]
SGD = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0, "shuffle": False}


def make(folder, objective, rows=ROWS, ref_model=None, trainer=prefnb.Trainer, **settings):
    usual = {"max_steps": 2, "logging_steps": 1, "disable_tqdm": True, "bf16": False}
    args = trainer.config_class(output_dir=str(folder), **SGD | usual | settings)
    return trainer(policy(), args, rows, rows, tokenizer(), ref_model, objective=objective)


def change(folder, objective, **settings):
    trainer = make(folder, objective, **settings)
    trainer.train()
    return flat(trainer.model.parameters()) - flat(policy().parameters())


def read(model, row):
    """The log-probs, entropies and ids of a row's completion, by the model's own forward pass."""
    start = len(tokenizer().encode(row["prompt"]))
    ids = torch.tensor([*tokenizer().encode(row["prompt"] + row["completion"]), tokenizer().eos_token_id])
    tokens = torch.distributions.Categorical(logits=model(ids[None]).logits[0, start - 1 : -1])
    return tokens.log_prob(ids[start:]), tokens.entropy(), ids[start:]


def plain_change(loss_of):
    model = policy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    return flat(model.parameters()) - flat(policy().parameters())


def entropy_bonus(step):
    return -(step.policy.logps + 0.3 * step.policy.entropy).mean()


def plain_entropy_bonus(model):
    return -torch.cat([logps + 0.3 * entropy for logps, entropy, _ in (read(model, row) for row in ROWS)]).mean()


@pytest.mark.parametrize("trainer", [prefnb.Trainer, prefnb.SFTTrainer])
@pytest.mark.parametrize(("scope", "tokens"), [("step", 1000), ("step", 16), ("example", 16)])
def test_an_entropy_bonus_gives_the_update_of_a_plain_loop(tmp_path, caplog, trainer, scope, tokens):
    objective = Objective(entropy_bonus, scope=scope, needs=["entropy"])
    ours = change(tmp_path, objective, trainer=trainer, micro_batch_tokens=tokens)
    assert gap(ours, plain_change(plain_entropy_bonus)) < 1e-4
    assert caplog.text.count("no sum of one term") == (scope == "example")  # a mean is not a sum


def weighted(step):
    scores = step.policy
    weights = step.column("weight") * torch.tensor([1 + (topic == "b") for topic in step.column("topic")]) + step.rows
    return -(weights[scores.example][scores.answer] * scores.logps * (scores.ids % 2)).sum() / 20


def plain_weighted(model):
    loss = 0
    for number, row in enumerate(ROWS):
        logps, _, ids = read(model, row)
        loss = loss - (row["weight"] * (1 + (row["topic"] == "b")) + number) * (logps * (ids % 2)).sum() / 20
    return loss


@pytest.mark.parametrize("scope", ["step", "example"])
def test_an_objective_reads_columns_rows_and_ids(tmp_path, caplog, scope):
    ours = change(tmp_path, Objective(weighted, scope=scope), micro_batch_tokens=16)
    assert gap(ours, plain_change(plain_weighted)) < 1e-4
    assert "no sum" not in caplog.text and "not used" not in caplog.text


def on_a_rank(folder, name, **settings):
    function = {"weighted": weighted, "entropy": entropy_bonus}[name]
    return change(folder, Objective(function, scope="example", needs=["entropy"]), **settings)


@pytest.mark.parametrize(("name", "plain"), [("weighted", plain_weighted), ("entropy", plain_entropy_bonus)])
def test_two_ranks_give_the_same_update(tmp_path, name, plain):
    for ours in on_ranks(2, on_a_rank, tmp_path, name, micro_batch_tokens=16):
        assert gap(ours, plain_change(plain)) < 1e-4


@pytest.mark.parametrize("settings", [{}, {"sync_ref_model": True}], ids=["table", "live"])
def test_the_reference_has_entropies_too(tmp_path, settings):
    def keep_entropy(step):
        return ((step.policy.entropy - step.reference.entropy) ** 2 - step.policy.logps * step.reference.logps).mean()

    def plain(model):
        ours, theirs = ([read(each, row) for row in ROWS] for each in (model, reference().requires_grad_(False)))
        return torch.cat([(a[1] - b[1]) ** 2 - a[0] * b[0] for a, b in zip(ours, theirs, strict=True)]).mean()

    objective = Objective(keep_entropy, uses_reference=True, needs="entropy")
    assert gap(change(tmp_path, objective, ref_model=reference(), **settings), plain_change(plain)) < 1e-4


def hardest_two(pairs):
    return (-logsigmoid(pairs.margin)).topk(min(2, len(pairs))).values.mean()


@pytest.mark.parametrize("loss", [hardest_two, PairLoss(hardest_two, scope="example")], ids=["plain", "misdeclared"])
def test_a_loss_that_looks_across_the_step_is_right_on_any_split(tmp_path, loss):
    whole, cut = (
        one_step(tmp_path / str(tokens), loss_type=loss, ref_model=reference(), micro_batch_tokens=tokens)[1]
        for tokens in (1000, 24)
    )
    assert gap(cut, whole) < 2e-5


@pytest.mark.parametrize("group_by_prompt", [False, True])
def test_a_pair_loss_reads_each_pairs_own_column(tmp_path, group_by_prompt):
    rows = [PAIRS[0] | {"votes": 2}, PAIRS[0] | {"rejected": " red.", "votes": 0}, PAIRS[1] | {"votes": 1}]
    loss = PairLoss(lambda pairs: -pairs.column("votes") * logsigmoid(pairs.margin), scope="example")
    _, ours = one_step(tmp_path / "a", rows, loss_type=loss, group_by_prompt=group_by_prompt, micro_batch_tokens=24)
    _, repeated = one_step(tmp_path / "b", [PAIRS[0], PAIRS[0], PAIRS[1]])
    assert gap(ours, repeated) < 2e-5


@pytest.mark.parametrize("scope", ["step", "example"])
def test_a_loss_reads_each_token_a_fixed_number_of_times(tmp_path, scope):
    def tokens_read(count):
        seen = []
        objective = Objective(lambda step: seen.append(len(step.policy.logps)) or -step.policy.logps.sum(), scope=scope)
        args = prefnb.TrainingConfig(
            output_dir=tmp_path / str(count), global_batch_size=99, micro_batch_tokens=16, max_steps=1, save_steps=None
        )
        rows = [row | {"prompt": f"{copy} {row['prompt']}"} for copy in range(count) for row in ROWS]
        prefnb.Trainer(policy(), args, rows, processing_class=tokenizer(), objective=objective).train()
        return sum(seen)

    assert tokens_read(8) == 4 * tokens_read(2)


def test_a_changed_column_is_another_run_only_for_a_users_objective(tmp_path):
    other = [row | {"weight": 1} for row in ROWS]
    make(tmp_path / "own", Objective(weighted)).train()
    with pytest.raises(ConfigError, match="columns of the training data"):
        make(tmp_path / "own", Objective(weighted), other).train(resume_from_checkpoint=True)
    for rows in (ROWS, other):
        make(tmp_path / "sft", None, rows, trainer=prefnb.SFTTrainer).train(resume_from_checkpoint=True)
    assert not (tmp_path / "sft" / "previous-1").exists()


def test_an_outcomes_metrics_are_logged_and_evaluated(tmp_path):
    def measured(step):
        return prefnb.Outcome(-step.policy.logps.mean(), {"weight": step.column("weight"), "constant": 2.0})

    trainer = make(tmp_path, Objective(measured))
    trainer.train()
    assert trainer.history["weight"][0] == trainer.evaluate()["eval_weight"] == 1.25
    assert trainer.history["constant"][0] == 2


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda step: step.policy.logps, ConfigError, "one number"),
        (lambda step: 0.5, ConfigError, "a float"),
        (lambda step: step.policy.logps.detach().sum(), ConfigError, "no gradient"),
        (lambda step: step.policy.entropy.sum(), ConfigError, "needs"),
        (lambda step: step.column("wieght"), DataError, "weight"),
        (lambda step: step.column("mixed"), DataError, "holds a str"),
    ],
)
def test_a_faulty_objective_is_told_why_before_any_update(tmp_path, function, error, words):
    trainer = make(tmp_path, Objective(function), [row | {"mixed": row["weight"] or "none"} for row in ROWS])
    with pytest.raises(error, match=words):
        trainer.train()
    assert torch.equal(flat(trainer.model.parameters()), flat(policy().parameters()))


@pytest.mark.parametrize("objective", [None, entropy_bonus])
def test_a_trainer_needs_an_objective(tmp_path, objective):
    with pytest.raises(ConfigError, match=r"prefnb\.Objective"):
        make(tmp_path, objective)


@pytest.mark.parametrize("name", ["compute_loss", "get_batch_loss_metrics", "create_optimizer", "floating_point_ops"])
def test_an_override_that_is_never_called_is_refused(tmp_path, name):
    mixin = type("Mixin", (), {name: lambda self, *given: 0})
    with pytest.raises(ConfigError, match=f"never calls Mixin.{name}"):
        make(tmp_path, None, trainer=type("Mine", (mixin, prefnb.SFTTrainer), {}))


def test_an_overridden_evaluate_is_the_one_that_training_calls(tmp_path):
    class Mine(prefnb.SFTTrainer):
        def evaluate(self, eval_dataset=None):
            return super().evaluate(eval_dataset) | {"eval_earliness": self.earliness()}

        def earliness(self):
            return math.exp(-self.history["step"].max())

    trainer = make(tmp_path, None, trainer=Mine, eval_steps=1, metric_for_best_model="earliness")
    trainer.train()
    assert trainer.best_checkpoint.name == "checkpoint-1"


def test_looking_at_a_trainer_builds_nothing(tmp_path):
    model = policy()
    trainer = prefnb.DPOTrainer(model, prefnb.DPOConfig(output_dir=tmp_path), PAIRS, processing_class=tokenizer())
    with model.get_input_embeddings().register_forward_hook(lambda *_: pytest.fail("the model was run")):
        assert (trainer.best_checkpoint, len(trainer.history)) == (None, 0) and "step 0" in repr(trainer)
