"""tune.json: what a search was asked, and its trials so far. It is all that a resumed search needs."""

from pathlib import Path
from typing import Any, Literal

import pydantic

from graphshard.common.files import write_atomically
from graphshard.errors import InputError
from graphshard.launcher.workflows.tuning.space import Space

TUNE_FILE = "tune.json"
TRIALS_FOLDER = "trials"
BEST_FOLDER = "best"


class Trial(pydantic.BaseModel):
    """One run of a search.

    Attributes:
        settings: Its values of the searched settings. The first trial has none, and runs with the defaults.
        state: `pruned` if it was ended for lagging behind, and `failed` if `train` refused it or it diverged.
        score: Its best value of the validation metric.
        error: Why it failed.
    """

    settings: dict[str, Any]
    state: Literal["running", "finished", "pruned", "failed"] = "running"
    score: float | None = None
    error: str | None = None


class SearchRecord(pydantic.BaseModel):
    """A search.

    Attributes:
        graph: The fingerprint of the parts.
        labels: The checksum of the file of --labels, if there is one.
        flags: Those of `train` that all trials share, without the cluster's.
        space: Without the user's, it is empty until the first trial has ended.
        metric: The validation metric that judges the trials, once the first has ended.
        trials: In the order that they ran.
        best: The number of the trial that the folder `best` is a copy of.
    """

    graph: str
    labels: str | None
    flags: dict[str, Any]
    space: Space
    metric: str = ""
    trials: list[Trial] = []
    best: int | None = None

    @classmethod
    def read(cls, folder: Path) -> "SearchRecord | None":
        """The search in `folder`, or None if it has none."""
        try:
            return cls.model_validate_json((folder / TUNE_FILE).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError):
            raise InputError(f"Cannot read {folder / TUNE_FILE}. Restore it, or choose another --out.") from None

    def write(self, folder: Path) -> None:
        write_atomically(folder / TUNE_FILE, self.model_dump_json(indent=1))


def trial_folder(folder: Path, number: int) -> Path:
    return folder / TRIALS_FOLDER / f"{number:03d}"
