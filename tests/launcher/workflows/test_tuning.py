"""`tune`. Most searches run their trainers in this process."""

import json
import sys
from importlib import import_module

import pytest

import graphshard as gs
from graphshard.launcher.report.display import Display
from graphshard.launcher.workflows.tuning.search import tune
from tests import graphs
from tests.scripts.trainings import proposing
from tests.support import InThisProcess, assert_same_weights, predict_here, read_lines, result_of

FIXED = {"model": "sage", "hidden": 8, "fanout": [3], "batch_size": 200, "epochs": 6}
SPACE = {"lr": {"low": 1e-5, "high": 0.3, "log": True}, "dropout": [0, 0.5]}
NET = """
import torch

class Net(torch.nn.Module):
    def __init__(self, in_features, out_features, width=3):
        super().__init__()
        self.mlp = torch.nn.Sequential(torch.nn.Linear(in_features, width), torch.nn.Linear(width, out_features))

    def forward(self, x, edge_index):
        return self.mlp(x)
"""


def search(parts, out, trials, space=SPACE, runner=None, **flags):
    tune(parts, out, trials, space, None, flags, runner or InThisProcess())
    return json.loads((out / "tune.json").read_text())


def settings_of(run):
    return json.loads((run / "run.json").read_text())["config"]


@pytest.fixture(scope="module")
def done(plain, tmp_path_factory):
    out = tmp_path_factory.mktemp("search")
    search(plain.parts(2), out, 10, **FIXED)
    return out


def test_the_best_run_has_the_best_validation_score_and_predicts(plain, done):
    record = json.loads((done / "tune.json").read_text())
    scores = {
        int(run.name): result_of(run)["val"]["accuracy"]
        for run in done.glob("trials/*")
        if (run / "metrics.json").exists()
    }
    assert record["best"] and scores[record["best"]] == max(scores.values()) > scores[0]
    assert_same_weights(done / "best", done / f"trials/{record['best']:03}")
    assert settings_of(done / "best").items() >= (FIXED | record["trials"][record["best"]]["settings"]).items()
    assert len(predict_here(plain.parts(2), done / "best")) == len(plain.label)
    page = (done / "report.html").read_text()
    assert page.count("/report.html") == 10 and f"Trial {record['best']} has the best validation accuracy" in page


def test_a_trial_that_lags_is_ended_early(done):
    trials = json.loads((done / "tune.json").read_text())["trials"]
    epochs = [len(read_lines(done / f"trials/{number:03}/epochs.jsonl")) for number in range(10)]
    assert [trial["state"] == "pruned" for trial in trials] == [count < 6 for count in epochs]
    assert min(epochs) < 6


def test_a_killed_search_ends_as_an_unbroken_one(plain, done, tmp_path):
    def die_in_the_third(graph, cluster, program):
        def listen(event):
            if program.run.name == "002" and getattr(event, "epoch", 0) == 4:
                raise KeyboardInterrupt
            program.on_message(event)

        InThisProcess()(graph, cluster, type(program)(**vars(program) | {"on_message": listen}))

    with pytest.raises(KeyboardInterrupt):
        search(plain.parts(2), tmp_path, 10, runner=die_in_the_third, **FIXED)
    assert (tmp_path / "best/model.pt").exists()
    assert search(plain.parts(2), tmp_path, 10, space=None) == json.loads((done / "tune.json").read_text())
    assert_same_weights(tmp_path / "best", done / "best")


def test_test_labels_play_no_part(plain, done, tmp_path):
    other = graphs.plain(tmp_path)
    labels = (other.label + (other.split == "test")) % 3
    graphs.write_table(tmp_path / "nodes.parquet", id=[f"n{i}" for i in range(240)], label=labels, split=other.split)
    found = search(other.parts(2), tmp_path / "search", 10, **FIXED)
    expected = json.loads((done / "tune.json").read_text())
    assert (found["trials"], found["best"]) == (expected["trials"], expected["best"])
    assert result_of(tmp_path / "search/best")["test"] != result_of(done / "best")["test"]


def test_the_default_space_lies_around_what_the_rules_chose(plain, tmp_path):
    shared = {"model": "residual", "fanout": [3], "global_batch_size": 40, "epochs": 14, "eval_every": 7, "hidden": 16}
    with proposing({"lr": 1e-9}, {"lr": 0.02}, **shared):
        record = search(plain.parts(2), tmp_path, 2, space=None, dropout=0.1, metric="loss")
    assert record["space"] == {
        "lr": {"low": 0.004, "high": 0.1, "log": True},
        "weight_decay": [0, 1e-5, 1e-4, 1e-3],
        "hidden": [8, 16, 32],
    }
    first, second = (tmp_path / "trials" / name for name in ("000", "001"))
    assert settings_of(second) == settings_of(first) | record["trials"][1]["settings"]
    assert not (second / "trial.json").exists()
    assert result_of(tmp_path / "best")["val"]["loss"] == min(result_of(run)["val"]["loss"] for run in (first, second))


def test_a_trial_that_diverges_fails_alone(plain, tmp_path):
    record = search(plain.parts(2), tmp_path, 2, {"lr": [1e30], "fanout": ["3,3"]}, model="sage", hidden=8, epochs=3)
    assert [trial["state"] for trial in record["trials"]] == ["finished", "failed"]
    assert "Lower --lr" in record["trials"][1]["error"] and record["best"] == 0


def test_models_and_their_arguments_can_be_searched(plain, tmp_path):
    (tmp_path / "net.py").write_text(NET)
    model = f"{tmp_path / 'net.py'}:Net"
    search(plain.parts(2), tmp_path / "own", 2, {"model_args": {"width": [5]}}, model=model, fanout=[2], epochs=1)
    assert settings_of(tmp_path / "own/trials/001")["model_args"] == {"width": 5}
    with proposing({"model": "residual", "input_dropout": 0.1, "global_batch_size": 500}):
        record = search(plain.parts(2), tmp_path / "named", 2, {"model": ["gcn"]}, hidden=8, epochs=1)
    assert record["trials"][1]["state"] == "finished" and settings_of(tmp_path / "named/trials/001")["model"] == "gcn"


@pytest.mark.parametrize(
    ("space", "flags", "message"),
    [
        ({"hiden": [8]}, {}, "did you mean `hidden`"),
        ({"hidden": 8}, {}, "hidden needs a list of values, or a range"),
        ({"dropout": {"low": 0, "high": 1}}, {}, "dropout: Input should be less than 1"),
        ({"lr": {"low": 0.1, "high": 0.01}}, {}, "`low` must be less than `high`"),
        ({"dropout": {"low": 0, "high": 0.5, "log": True}}, {}, "`low` must be above 0"),
        ({"fanout": {"low": 1, "high": 5}}, {}, "fanout is no number"),
        ({"metric": ["loss"]}, {}, "another --metric cannot be compared"),
        ({"lr": [0.1]}, {"lr": 0.2}, "lr is both in the space and among the fixed"),
        ({}, {}, "names no setting"),
    ],
)
def test_a_wrong_space_is_refused_before_anything_is_written(plain, tmp_path, space, flags, message):
    with pytest.raises(gs.InputError, match=message):
        gs.tune(plain.parts(2), out=tmp_path / "search", trials=2, space=space, **flags)
    assert not (tmp_path / "search").exists()


def test_another_search_or_a_folder_of_other_files_is_refused(plain, done, tmp_path):
    with pytest.raises(gs.InputError, match="holds a search with --hidden 8"):
        gs.tune(plain.parts(2), out=done, trials=11, hidden=9)
    with pytest.raises(gs.InputError, match="of another space"):
        gs.tune(plain.parts(2), out=done, trials=11, space={"lr": [0.1]})
    with pytest.raises(gs.InputError, match="on another graph"):
        gs.tune(plain.parts(4), out=done, trials=11)
    (tmp_path / "best").mkdir()
    with pytest.raises(gs.InputError, match="its best would be overwritten"):
        gs.tune(plain.parts(2), out=tmp_path, trials=2)


def test_a_graph_without_validation_is_refused(tmp_path):
    parts = graphs.plain(tmp_path, split=["train", "test"] * 120).parts(1)
    with pytest.raises(gs.InputError, match="on the validation split, and there is none"):
        search(parts, tmp_path / "search", 2, **FIXED)


def test_without_optuna_the_message_installs_it(plain, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(gs.InputError, match=r"pip install 'graphshard\[tune\]'"):
        gs.tune(plain.parts(2), out=tmp_path, trials=2)


def test_real_jobs_share_their_servers_and_take_a_class(plain, tmp_path, monkeypatch):
    started, hear = [], Display.hear

    def note(display, host, message):
        started.append(getattr(message, "role", None))
        hear(display, host, message)

    monkeypatch.setattr(Display, "hear", note)
    (tmp_path / "nets").mkdir()
    (tmp_path / "nets/__init__.py").touch()
    (tmp_path / "nets/small.py").write_text(NET)
    monkeypatch.syspath_prepend(tmp_path)
    settings = {"model": import_module("nets.small").Net, "fanout": [2], "epochs": 2, "device": "cpu", "tls": True}
    best = gs.tune(plain.parts(2), out=tmp_path / "search", trials=2, space={"lr": [0.1]}, **settings)
    assert (started.count("server"), started.count("trainer")) == (1, 2)
    assert best.metrics == result_of(tmp_path / "search/best")
    assert settings_of(best.folder)["model"] == "nets.small:Net"
