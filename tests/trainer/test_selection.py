"""The trial on validation, and the settings that defaults need from the loop."""

import json

import numpy as np
import pytest
import torch

import graphshard as gs
from graphshard.errors import STOPPED_EXIT_CODE
from graphshard.launcher.report.display import Display
from graphshard.trainer import selection
from graphshard.trainer.config.rules.record import Choices
from graphshard.trainer.learner import Learner
from graphshard.trainer.run.events import Chosen, EpochDone
from graphshard.trainer.tasks.labels import LabelTask
from tests import graphs
from tests.scripts.trainings import proposing
from tests.support import assert_same_weights, cli, losses, predict_here, read_lines, result_of, train_here

SHARED = {"global_batch_size": 30, "epochs": 16, "eval_every": 2, "hidden": 8, "fanout": [3], "model": "sage"}
STUCK = {"lr": 1e-9}
LEARNS = {"lr": 0.05, "hidden": 12}
SMALL = {"hidden": 8, "fanout": [3], "global_batch_size": 50, "lr": 0.05}


def with_trial(parts, out, *rivals, **given):
    with proposing(*(rivals or (STUCK, LEARNS)), **SHARED):
        return train_here(parts, out, defaults=True, **given)


def choices_of(run):
    return Choices.model_validate_json((run / "choices.json").read_text())


@pytest.fixture(scope="module")
def run(plain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chosen")
    with_trial(plain.parts(2), folder)
    return folder


@pytest.fixture
def steps(monkeypatch):
    """The learning rate of each step that is taken. Set `before` to act ahead of a step."""

    class Steps(list):
        before = staticmethod(lambda learner: None)

    taken, train_step = Steps(), Learner._train_step

    def counted(learner, batch):
        taken.before(learner)
        taken.append(learner._config.lr)
        return train_step(learner, batch)

    monkeypatch.setattr(Learner, "_train_step", counted)
    return taken


def test_the_better_candidate_trains_as_it_would_have_alone(plain, run, tmp_path):
    choices = choices_of(run)
    stuck, learns = (each.val["accuracy"] for each in choices.candidates)
    assert choices.winner.name == "b" and learns > stuck
    train_here(plain.parts(2), tmp_path, **{**SHARED, **LEARNS}, shuffle="global")
    assert losses(run) == losses(tmp_path)
    assert_same_weights(run, tmp_path)
    assert not (tmp_path / "choices.json").exists()


def test_the_winners_settings_are_the_runs_everywhere(plain, run, tmp_path):
    assert json.loads((run / "run.json").read_text())["config"]["hidden"] == 12
    page = (run / "report.html").read_text()
    assert "--lr 0.05 --hidden 12" in page and "its own" in page and "Kept b" in page
    with gs.load(run) as model:
        rows = {row["id"]: row["prediction"] for row in predict_here(plain.parts(2), run)}
        assert model.predict(["n7"])["prediction"].to_pylist() == [rows["n7"]]
    warm = train_here(plain.parts(2), tmp_path, init_from=str(run), epochs=1, batch_size=100)._config
    assert (warm.hidden, warm.lr, warm.global_batch_size) == (12, 0.05, None)


def test_the_command_makes_the_same_choices_on_two_hosts_as_one_process_does(plain, tmp_path):
    flags = "--epochs 10 --global-batch-size 12 --fanout 3 --hidden 8 --local-hosts 2 --device cpu"
    printed = cli("train", plain.parts(2), "--out", tmp_path / "two", flags).stdout
    train_here(plain.parts(1), tmp_path / "one", defaults=True, epochs=10, global_batch_size=12, fanout=3, hidden=8)
    two, one = choices_of(tmp_path / "two"), choices_of(tmp_path / "one")
    assert two.has_trial and f"Kept {one.winner.name}" in printed
    assert two.winner.config == one.winner.config
    assert json.loads((tmp_path / "two/run.json").read_text())["config"] == one.winner.config.model_dump()


def test_the_choices_are_printed_with_their_reasons(run, capsys):
    Display(["local"], None).hear(0, Chosen(choices=choices_of(run)))
    scores, _, *reasons = capsys.readouterr().out.splitlines()
    assert scores.startswith("Trial on validation, by accuracy: a 0.") and scores.endswith("Kept b.")
    assert "  --lr 0.05 --hidden 12: its own" in reasons


def test_the_trial_takes_a_third_of_the_steps_and_sees_no_test_seed(plain, tmp_path, steps, monkeypatch):
    scored, labels = [], LabelTask._split_outputs

    def noted(task, split):
        scored.append((len(steps), split.name, len(task._own_seeds(split))))
        return labels(task, split)

    monkeypatch.setattr(LabelTask, "_split_outputs", noted)
    monkeypatch.setattr(selection, "VALIDATION_SEEDS", 25)
    with_trial(plain.parts(2), tmp_path)
    in_trial = len(steps) - len(losses(tmp_path))
    assert in_trial == len(steps) // 3
    assert [what for step, *what in scored if step <= in_trial] == [["VAL", 25]] * 4


@pytest.mark.parametrize("how", ["crash", "stop"])
def test_an_interrupted_trial_goes_on_with_the_next_candidate(plain, run, tmp_path, steps, how):
    def interrupt(learner):
        if steps.count(0.05) == 3 and how == "crash":
            raise SystemExit(STOPPED_EXIT_CODE)
        if steps.count(0.05) == 3:
            learner._supervisor.stop_requested.set()

    steps.before = interrupt
    with pytest.raises(SystemExit) as leaving:
        with_trial(plain.parts(2), tmp_path)
    assert leaving.value.code == STOPPED_EXIT_CODE and len(steps) < 25
    steps.clear()
    steps.before = lambda learner: None
    with_trial(plain.parts(2), tmp_path)
    assert set(steps) == {0.05}
    assert choices_of(tmp_path) == choices_of(run)
    assert_same_weights(tmp_path, run)


def test_scores_of_other_candidates_are_not_taken_over(plain, run, tmp_path):
    (tmp_path / ".graphshard.lock").touch()
    (tmp_path / "trial.json").write_bytes((run / "trial.json").read_bytes())
    with_trial(plain.parts(2), tmp_path, LEARNS, STUCK)
    assert choices_of(tmp_path).winner.name == "a"


def test_a_resume_keeps_its_settings_whatever_the_rules_now_say(plain, tmp_path):
    with_trial(plain.parts(2), tmp_path / "run", checkpoints=str(tmp_path / "place"))
    before = choices_of(tmp_path / "run")
    (tmp_path / "run" / "choices.json").unlink()
    resumed = with_trial(plain.parts(2), tmp_path / "run", {"hidden": 4}, epochs=17)
    assert (resumed._config.hidden, resumed._loader.epoch) == (12, 17)
    assert choices_of(tmp_path / "run") == before


@pytest.mark.parametrize(
    ("metric", "values", "kept"),
    [
        ("accuracy", [0.80, 0.81, 0.70], 0),
        ("accuracy", [0.80, 0.83, 0.84], 2),
        ("recall@10", [0.05, 0.06], 1),
        ("mae", [4.0, 3.7], 0),
        ("mae", [4.0, 3.5, 9.0], 1),
        ("r2", [-1.0, -0.5], 1),
    ],
)
def test_the_first_candidate_stays_unless_another_is_clearly_better(metric, values, kept):
    assert selection._best_position([{metric: value} for value in values], metric, margin=0.1) == kept


def test_a_candidate_that_diverges_loses(plain, tmp_path):
    with_trial(plain.parts(2), tmp_path, {"lr": 1e30, "fanout": [3, 3]}, STUCK)
    assert [bool(each.val) for each in choices_of(tmp_path).candidates] == [False, True]
    assert choices_of(tmp_path).winner.name == "b"


@pytest.mark.gpu
def test_a_trial_with_averaged_weights_runs_on_a_gpu(plain, tmp_path):
    rivals = [{**STUCK, "optimizer": "adamw"}, {**LEARNS, "lr": 0.2, "optimizer": "adagrad", "weight_averaging": 0.9}]
    training = with_trial(plain.parts(2), tmp_path, *rivals, device="cuda", epochs=12)
    assert training._device.type == "cuda" and choices_of(tmp_path).winner.name == "b"


def test_the_result_is_the_moving_average_of_the_steps_weights(tmp_path, steps):
    parts = graphs.plain(tmp_path, split=["train", "test"] * 120).parts(1)
    seen = []
    steps.before = lambda learner: seen.append(next(learner._task.encoder.parameters()).detach().clone())
    train_here(parts, tmp_path / "averaged", **SMALL, epochs=8, weight_averaging=0.6)
    steps.before = lambda learner: None
    plain_run = train_here(parts, tmp_path / "plain", **SMALL, epochs=8)
    assert losses(tmp_path / "averaged") == losses(tmp_path / "plain")

    name, last = next(plain_run._task.encoder.named_parameters())
    average = 0
    for done, weight in enumerate([*seen[1:], last.detach()]):
        decay = min(0.6, done / (done + 10))
        average = decay * average + (1 - decay) * weight
    torch.testing.assert_close(torch.load(tmp_path / "averaged/model.pt", weights_only=True)["model"][name], average)
    with gs.load(tmp_path / "averaged") as model:
        torch.testing.assert_close(next(model.module.parameters()).detach(), average)


@pytest.mark.parametrize("optimizer", ["adamw", "adagrad"])
def test_averaging_and_each_optimizer_resume_exactly(plain, tmp_path, optimizer):
    settings = {**SMALL, "weight_averaging": 0.9, "optimizer": optimizer, "weight_decay": 0.01}
    training = train_here(plain.parts(2), tmp_path / "unbroken", **settings, epochs=4)
    assert type(training._optimizer).__name__.lower() == optimizer
    train_here(plain.parts(2), tmp_path / "resumed", **settings, epochs=2)
    train_here(plain.parts(2), tmp_path / "resumed", epochs=4)
    assert result_of(tmp_path / "resumed") == result_of(tmp_path / "unbroken")
    assert_same_weights(tmp_path / "resumed", tmp_path / "unbroken")


def test_both_batch_sizes_are_refused_and_a_flag_replaces_the_other_on_resume(plain, tmp_path):
    with pytest.raises(gs.InputError, match="--batch-size, for each trainer, or --global-batch-size"):
        train_here(plain.parts(2), tmp_path, **SMALL, batch_size=5)
    train_here(plain.parts(2), tmp_path, **SMALL, epochs=1)
    train_here(plain.parts(2), tmp_path, batch_size=70, epochs=2)
    largest = [max(line["seeds"] for line in read_lines(tmp_path / "log.jsonl") if line["epoch"] == n) for n in (1, 2)]
    assert largest == [50, 70]


def test_a_run_of_many_quick_epochs_saves_and_prints_only_some(plain, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("graphshard.trainer.loop._CHECKPOINT_SECONDS", np.inf)
    monkeypatch.setattr("graphshard.launcher.report.display._EPOCH_SECONDS", np.inf)
    train_here(plain.parts(2), tmp_path, **{**SMALL, "global_batch_size": 500}, epochs=51, eval_every=20)
    saved = [json.loads(path.read_text())["step"] for path in sorted(tmp_path.glob("checkpoints/*/manifest.json"))]
    assert saved == [1, 51]
    capsys.readouterr()
    display = Display(["local"], tmp_path)
    for line in read_lines(tmp_path / "epochs.jsonl"):
        display.hear(0, EpochDone(**line, total_epochs=51))
    assert capsys.readouterr().out.count("Epoch") == 2
    assert (tmp_path / "logs/all.log").read_text().count("Epoch") == 51
