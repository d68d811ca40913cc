"""How flags and the rules' proposals combine, and what rules may know."""

import numpy as np
import pytest

import graphshard as gs
from graphshard.partition.store.manifest import read_manifest
from graphshard.trainer.config.plan import plan_run
from graphshard.trainer.config.rules.choosing import plan_with_rules
from graphshard.trainer.config.rules.facts import facts_of
from graphshard.trainer.config.rules.proposal import Choice
from graphshard.trainer.config.rules.record import as_flags
from graphshard.trainer.config.settings import TrainConfig
from tests import graphs
from tests.scripts.trainings import proposing
from tests.support import cut_files, table

RIVALS = ({"model": "gcn", "hidden": 16}, {"model": "residual", "hidden": 32, "input_dropout": 0.2})
SHARED = {"global_batch_size": 20, "epochs": 40, "patience": 5, "fanout": [4, 4]}


def planned(parts, rivals=RIVALS, shared=SHARED, **given):
    with proposing(*rivals, **shared):
        return plan_with_rules(TrainConfig(**given), read_manifest(parts))


def chosen(contender):
    return {name: value for choice in contender.choices for name, value in choice.settings.items()}


def test_each_candidate_has_the_shared_settings_and_its_share_of_the_steps(plain):
    plan, choices = planned(plain.parts(1))
    assert [chosen(each) for each in choices.candidates] == [{**SHARED, **own, "shuffle": "global"} for own in RIVALS]
    assert plan.config == choices.candidates[0].config
    planned_steps = 40 * -(-(plain.split == "train").sum() // 20)
    assert sum(each.trial_steps for each in choices.candidates) == planned_steps // 2


def test_the_trial_is_bounded_however_long_the_run(plain):
    _, choices = planned(plain.parts(1), epochs=100_000)
    assert {(each.trial_steps, each.trial_validations) for each in choices.candidates} == {(500, 4)}


def test_a_flag_overrides_its_setting_in_every_candidate(plain):
    _, choices = planned(plain.parts(1), fanout="5,5,5", hidden=8)
    for contender in choices.candidates:
        assert (contender.config.fanout, contender.config.hidden, contender.config.epochs) == ([5, 5, 5], 8, 40)
        assert not {"fanout", "hidden"} & chosen(contender).keys()


def test_a_batch_size_and_a_number_of_epochs_are_taken_as_given(plain):
    plan, _ = planned(plain.parts(1), shared={**SHARED, "eval_every": 5}, batch_size=7, epochs=3)
    assert plan.config.eval_every == 1
    assert (plan.config.global_batch_size, plan.config.patience, plan.config.shuffle) == (None, None, "local")


@pytest.mark.parametrize(
    ("given", "model"), [({"model": "sage"}, "sage"), ({"heads": 2}, "gat"), ({"bases": 2}, "rgcn")]
)
def test_a_named_or_implied_model_keeps_its_fixed_defaults(plain, given, model):
    plan, choices = planned(plain.parts(1), **given)
    assert choices is None
    assert plan == plan_run(TrainConfig(**{**given, "model": model}), plan.graph)


@pytest.mark.parametrize("given", [{"model": "residual"}, {"input_dropout": 0.1}])
def test_only_the_candidates_that_fit_the_flags_are_left(plain, given):
    _, choices = planned(plain.parts(1), **given)
    assert [(each.name, each.config.hidden, each.trial_steps) for each in choices.candidates] == [("b", 32, 0)]


def test_a_dropout_of_0_drops_no_input_either(plain):
    rates = [planned(plain.parts(1), model="residual", dropout=rate)[0].config.input_dropout for rate in (0, 0.1)]
    assert rates == [0, 0.2]


def test_a_model_of_one_task_gets_that_tasks_rules(plain):
    plan, choices = plan_with_rules(
        TrainConfig(model="embedding"), read_manifest(plain.parts(1, edge_split="0.8,0.1,0.1"))
    )
    assert (plan.config.task, plan.config.model) == ("link", "embedding")
    assert choices == plan_with_rules(TrainConfig(model="embedding", task="link"), plan.graph)[1]


def test_candidates_that_a_flag_makes_equal_need_no_trial(plain):
    _, choices = planned(plain.parts(1), [{"hidden": 16}, {"hidden": 32}], hidden=8)
    assert not choices.has_trial


def test_a_choice_that_a_flag_rules_out_is_dropped_and_the_rest_stay(plain):
    plan, _ = planned(plain.parts(1), [{"fanout": [], "hidden": 16}], edge_features=True)
    assert (plan.config.fanout, plan.config.hidden, plan.config.epochs) == ([15, 10], 16, 40)


def test_a_wrong_flag_is_refused_by_its_own_name(plain):
    with pytest.raises(gs.InputError, match="--metric must be one of accuracy, loss here, not 'mae'"):
        planned(plain.parts(1), metric="mae")


def test_without_validation_there_is_no_trial_and_no_patience(tmp_path):
    plan, choices = planned(graphs.plain(tmp_path, split=["train", "test"] * 120).parts(1))
    assert (len(choices.candidates), plan.config.model, plan.config.patience) == (1, "gcn", None)


def test_a_run_too_short_for_a_trial_takes_the_first_candidate(plain):
    assert not planned(plain.parts(1), epochs=2)[1].has_trial


@pytest.mark.parametrize(
    ("graph", "given"),
    [
        ("plain", {"fanout": "5,5,5"}),
        ("plain", {"inductive": True, "sampling": "labor"}),
        ("plain", {"sample_on": "device", "precision": "bf16"}),
        ("plain", {"edge_features": True, "hidden": 7}),
        ("typed", {"weighted": True, "featureless": "degree"}),
        ("typed", {"task": "link", "decoder": "dot"}),
        ("typed", {"task": "link", "hidden": 7, "negatives": 3, "negatives_from": "batch"}),
        ("typed", {"task": "link", "fanout": "5,5", "exclude_targets": "none"}),
        ("typed", {"task": "link", "target": "writes", "metric": "recall@20", "weighted": True}),
        ("molecules", {"task": "graph", "fanout": "all,all,all"}),
        ("timed", {"task": "node", "window": "40", "sampling": "latest"}),
        ("timed", {"task": "edge", "history": False, "edge_features": False}),
        ("timed", {"task": "link", "decoder": "dot", "negatives_from": "degree"}),
    ],
)
def test_the_real_rules_go_with_any_flags_and_any_cut(request, graph, given):
    options = {"edge_split": "0.8,0.1,0.1"} if given.get("task") in ("link", "edge") else {}
    cuts = [read_manifest(request.getfixturevalue(graph).parts(count, **options)) for count in (1, 4)]
    (plan, choices), (_, of_other_cut) = (plan_with_rules(TrainConfig(**given), cut) for cut in cuts)
    assert choices and choices == of_other_cut
    assert plan.config.model_dump(include=set(given)) == TrainConfig(**given).model_dump(include=set(given))


@pytest.mark.parametrize("task", ["node", "edge", "link"])
def test_no_fact_changes_without_the_test_periods_rows(tmp_path, task):
    random = np.random.default_rng(0)
    ids = np.arange(100)
    dst = random.integers(1, 100, 600)
    src = random.integers(dst)
    time = dst + random.integers(3, size=600)

    def facts(before):
        kept = time < before
        files = {
            "n.csv": table("id,time,x,label", *(column[:before] for column in (ids, ids, ids % 7, ids % 2))),
            "e.csv": table("src,dst,time,label", src[kept], dst[kept], time[kept], src[kept] % 2),
            "k.csv": table("src,dst", dst[dst < before], src[dst < before] % 5),
            "graph.yaml": "nodes: {n: {file: n.csv, time: time, features: [x]}, kind: }\n"
            "edges: {e: {file: e.csv, from: n, to: n, time: time, label: label, reverse: true}, "
            "k: {file: k.csv, from: n, to: kind}}",
        }
        manifest = read_manifest(cut_files(tmp_path, files, val_from="60", test_from="80"))
        return facts_of(plan_run(TrainConfig(task=task, target=["n" if task == "node" else "e"]), manifest))

    whole = facts(200)
    assert whole == facts(80)
    assert (whole.train_seeds, whole.validation_seeds) == (
        (60, 20) if task == "node" else ((time < 60).sum(), ((time >= 60) & (time < 80)).sum())
    )


def test_a_choice_is_shown_as_it_would_be_typed():
    choice = Choice({"fanout": [], "history": True, "edge_features": False, "lr": 0.01}, "")
    assert as_flags(choice) == "--fanout none --history --no-edge-features --lr 0.01"
