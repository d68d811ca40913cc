"""From SQLite files to explained forecasts, by describe, labels, partition, train and explain. See docs/labels.md.

Each model is also scored on the test rows of the label file that `make accuracy` uses, beside that case's goal.
"""

import argparse
import json
import shutil
import sqlite3
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import pandas as pd

from benchmarks.accuracy_cases import CASES
from benchmarks.common import DATA, GRAPHSHARD, WORK, check, print_table, run

FOLDER = WORK / "five-commands"
MARGIN = 0.02
Tables = dict[str, pd.DataFrame]


def formula1() -> Tables:
    files = [path for path in sorted((DATA / "formula1").glob("*.csv.gz")) if not path.name.startswith("labels")]
    return {path.name.split(".")[0]: pd.read_csv(path, na_values="\\N", keep_default_na=False) for path in files}


def movielens() -> Tables:
    folder = DATA / "movielens_small"
    ratings = pd.read_csv(folder / "edges_user__rates__movie.csv.gz")
    return {
        "users": pd.read_csv(folder / "nodes_user.csv").rename(columns={"id": "userId"}),
        "movies": pd.read_csv(folder / "nodes_movie.csv").rename(columns={"id": "movieId"}),
        "ratings": ratings.rename(columns={"src": "userId", "dst": "movieId"}),
    }


@dataclass(frozen=True)
class Question:
    tables: Callable[[], Tables]
    label: str
    flags: str  # of `labels`. The splits are those of the accuracy case.
    reference: str  # that case's label file


# Formula 1's tables end where the reference's test period begins, so `labels` itself makes no test split.
RACES = "--for drivers --from results --val-from 2005-01-01 --test-from 2010-01-01"
QUESTIONS = {
    "churn": Question(
        movielens,
        "count(*) = 0",
        "--for users --from ratings --within 90d --active 90d --val-from 2013-01-01 --test-from 2016-01-01",
        "movielens_small/labels_churn.csv.gz",
    ),
    "formula1-dnf": Question(formula1, "bool_or(statusId != 1)", f"{RACES} --within 30d", "formula1/labels_dnf.csv.gz"),
    "formula1-position": Question(
        formula1, "avg(positionOrder)", f"{RACES} --within 60d", "formula1/labels_position.csv.gz"
    ),
}


def write_database(tables: Tables, path: Path) -> None:
    """A table's first column is its primary key if it is unique, and a column of that name elsewhere a foreign key."""
    owners = {rows.columns[0]: name for name, rows in tables.items() if rows.iloc[:, 0].is_unique}
    with closing(sqlite3.connect(path)) as database:
        for name, rows in tables.items():
            rows = rows.convert_dtypes()
            definitions = []
            for column, dtype in rows.dtypes.items():
                definition = f'"{column}" ' + {"i": "INTEGER", "f": "REAL"}.get(dtype.kind, "TEXT")
                if column in owners:
                    definition += " PRIMARY KEY" if owners[column] == name else f" REFERENCES {owners[column]}"
                definitions.append(definition)
            database.execute(f"CREATE TABLE {name} ({', '.join(definitions)})")
            rows.to_sql(name, database, if_exists="append", index=False)


def run_case(name: str, seeds: int) -> list[tuple[dict, dict, float]]:
    """For each seed: the run's metrics, its metrics on the reference's test rows, and the seconds of `train`."""
    question = QUESTIONS[name]
    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_database(question.tables(), folder / "data.db")
    reference = pd.read_csv(DATA / question.reference).query("split == 'test'")
    reference.to_csv(folder / "reference.csv", index=False)
    reference.iloc[:20, :2].to_csv(folder / "asked.csv", index=False)

    def graphshard(command: str, *more: object) -> str:
        return run(*GRAPHSHARD, *command.split(), *more, cwd=folder)

    graphshard("describe data.db --out graph.yaml")
    print(graphshard(f"labels graph.yaml {question.flags} --out labels.parquet --label", question.label))
    graphshard("partition graph.yaml --parts 4 --out parts")
    results = []
    for seed in range(seeds):
        started = time.perf_counter()
        graphshard(f"train parts --labels labels.parquet --seed {seed} --out run-{seed}")
        seconds = time.perf_counter() - started
        own = json.loads((folder / f"run-{seed}/metrics.json").read_text())
        results.append((own, json.loads(graphshard(f"evaluate run-{seed} --labels reference.csv --json")), seconds))
    graphshard("explain run-0 --nodes asked.csv --out reasons.parquet --html reasons.html")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of: {', '.join(QUESTIONS)}")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if set(arguments.names) - set(QUESTIONS):
        parser.error(f"the cases are {', '.join(QUESTIONS)}")
    if not DATA.is_dir():
        sys.exit(f"The public graphs are not in {DATA}. Set GRAPHSHARD_TEST_DATA; see docs/accuracy.md.")

    rows = []
    met = []
    for name in arguments.names or QUESTIONS:
        case = CASES[name]
        own, on_reference, seconds = zip(*run_case(name, arguments.seeds), strict=True)
        score = mean(metrics["test"][case.metric] for metrics in on_reference)
        goal = case.at_least or case.at_most
        shortfall = goal - score if case.at_least else score - goal
        met.append(check(f"{name}: {score:.4f}; within {MARGIN} of {goal}", shortfall <= MARGIN))
        own_scores = [
            f"{mean(metrics[split][case.metric] for metrics in own):.3f}" if own[0][split] else ""
            for split in ("val", "test")
        ]
        rows.append([name, case.metric, *own_scores, f"{score:.3f}", goal, round(mean(seconds))])
    print_table(["Case", "Metric", "Own val", "Own test", "The reference's test", "Goal", "Seconds to train"], rows)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
