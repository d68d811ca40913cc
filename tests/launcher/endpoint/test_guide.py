"""The guide to the weekly refresh runs as it is written."""

import json

import pytest

from tests.support import DATA, ROOT, free_port, needs_data
from tests.test_docs import blocks, run_block


@pytest.mark.manual
@needs_data
def test_the_guide_scores_a_new_trader_and_moves_to_the_next_week(tmp_path):
    """With one epoch for each run."""
    (tmp_path / "data").symlink_to(DATA)
    script = "".join(text for _, text in blocks(ROOT / "docs/guides/weekly-refresh.md", "bash"))
    script = script.replace("8000", str(free_port())).replace("graphshard train", "graphshard train --epochs 1")
    printed = run_block("trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n" + script, tmp_path)
    health, first, kept, second, status = [json.loads(line) for line in printed.splitlines() if line.startswith('{"')]
    assert (health, kept["kept_rows"]) == ({"status": "ok"}, 1)
    assert [reply["predictions"][0]["src"] for reply in (first, second)] == [5227, 5255]
    assert (status["run"], status["kept_rows"], status["reload_error"]) == (str(tmp_path / "week-2/run"), 0, None)
