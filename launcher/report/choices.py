"""Shows the settings that were chosen from the data, with their reasons and the trial's scores."""

from pathlib import Path

from graphshard.errors import InputError
from graphshard.launcher.report.html import Html, table, tag, words_cell
from graphshard.trainer.config.rules.record import Choices, Contender, as_flags
from graphshard.trainer.run.store import CHOICES_FILE


def choice_lines(choices: Choices) -> list[str]:
    """The choices, for the terminal."""
    lines = []
    if choices.has_trial:
        scores = "; ".join(f"{each.name} {_score(each)}" for each in choices.candidates)
        lines.append(f"Trial on validation, by {choices.winner.config.metric}: {scores}. {_verdict(choices)}")
    lines.append("Chosen from the data; a flag overrides its setting:")
    return lines + [f"  {as_flags(choice)}: {choice.reason}" for choice in choices.winner.choices]


def choice_sections(run: Path) -> list[Html]:
    """The choices of the run in this folder, for its report. Nothing if it has none."""
    path = run / CHOICES_FILE
    if not path.exists():
        return []
    try:
        choices = Choices.model_validate_json(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} is damaged, so there is no report. Delete it.") from None
    reasons = [[words_cell(as_flags(choice)), words_cell(choice.reason)] for choice in choices.winner.choices]
    sections = [tag("h2", "Chosen from the data"), table(["Settings", words_cell("Reason", "th")], reasons)]
    if choices.has_trial:
        header = ["Candidate", "Steps", f"Validation {choices.winner.config.metric}"]
        rows = [[each.name, each.trial_steps, _score(each)] for each in choices.candidates]
        sections += [
            tag("p", f"The candidates had a short trial on validation. {_verdict(choices)}"),
            table(header, rows),
        ]
    return sections


def _verdict(choices: Choices) -> str:
    if choices.kept:
        return f"Kept {choices.winner.name}."
    return f"Kept {choices.winner.name}, as no other is clearly better."


def _score(contender: Contender) -> str:
    if not contender.val:
        return "diverged"
    value = contender.val.get(contender.config.metric or "")
    return "undefined" if value is None else f"{value:.4f}"
