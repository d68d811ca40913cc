"""The settings of `graphshard labels`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from graphshard.common.settings import Settings, split_commas
from graphshard.errors import InputError
from graphshard.partition.config.options import Size
from graphshard.partition.config.spec import Text
from graphshard.partition.config.text_options import TextOptions


class QuestionOptions(Settings):
    label: str = Field(description='A SQL aggregate over the linked rows of a window, such as "count(*) = 0".')
    within: Text = Field(description="How far ahead the question looks, such as 90d.")
    active: Text | None = Field(None, description="Ask it only of those that had a linked row in this long before.")
    via: Annotated[list[str], BeforeValidator(split_commas)] | None = Field(
        None, description="The keys that lead from --from to --for, if there are several ways."
    )
    every: Text | None = Field(
        None, description="The time between two labels. By default --within, or a third of it if labels would be few."
    )
    val_from: Text | None = Field(None, description="When validation begins. By default, after 70% of the time.")
    test_from: Text | None = Field(None, description="When the test begins. By default, halfway from there to the end.")


class ResourceOptions(Settings):
    memory: Size | None = Field(None, description="The memory budget, such as 4G. By default, what is free.")
    scratch: Path | None = Field(None, description="A folder for temporary files. By default, beside --out.")
    force: bool = Field(False, description="Replace --out.")


class LabelOptions(QuestionOptions, ResourceOptions, TextOptions):
    """What `labels` takes, besides the graph, --for, --from and --out."""


def require_duckdb() -> None:
    if not find_spec("duckdb"):
        raise InputError("`labels` needs DuckDB. Install it with `pip install 'graphshard[labels]'`.")
