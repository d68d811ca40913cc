import pytest
import torch
from torch.optim import lr_scheduler

import graphshard as gs
from graphshard.trainer.loop import Training
from tests.scripts.trainings import die_at, resolved
from tests.support import assert_same_weights, train_here


@pytest.mark.parametrize("schedule", ["constant", "cosine", "linear"])
def test_the_rates_are_those_of_torchs_schedulers(typed, tmp_path, monkeypatch, schedule):
    rates, scales, step = [], [], torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda own: rates.append(own.param_groups[0]["lr"]) or step(own))
    monkeypatch.setattr("graphshard.trainer.features.embeddings.EmbeddingTable.step", lambda _, s: scales.append(s))
    whole = int((typed.split == "train").sum())
    train_here(
        typed.parts(2), tmp_path, hidden=4, epochs=8, batch_size=whole, lr=0.1, lr_schedule=schedule, warmup_steps=4
    )

    optimizer, expected = torch.optim.SGD([torch.zeros(1)], 0.1), []
    decay = {
        "constant": lambda: lr_scheduler.ConstantLR(optimizer, 1),
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, 8),
        "linear": lambda: lr_scheduler.LinearLR(optimizer, 1, 0, 8),
    }[schedule]()
    for warmth in (0.25, 0.5, 0.75, 1, 1, 1, 1, 1):
        expected.append(warmth * decay.get_last_lr()[0])
        optimizer.step()
        decay.step()
    assert rates == pytest.approx(expected) and [0.1 * scale for scale in scales] == pytest.approx(expected)


def test_a_schedule_resumes_in_mid_epoch(typed, tmp_path):
    settings = {"hidden": 4, "epochs": 2, "batch_size": 10, "lr_schedule": "cosine", "checkpoint_every": 2}
    train_here(typed.parts(2), tmp_path / "unbroken", **settings)
    with gs.connect(typed.parts(2), out=tmp_path / "run") as job, pytest.raises(InterruptedError):
        die_at(training := Training(job._components, resolved(job._components, settings)), 3)
        training.run()
    train_here(typed.parts(2), tmp_path / "run", **settings)
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
