"""The settings of `describe`."""

from pathlib import Path

from pydantic import Field

from graphshard.partition.config.spec import DriverName
from graphshard.partition.config.text_options import TextOptions


class DescribeOptions(TextOptions):
    driver: DriverName | None = Field(None, description="The database's ADBC driver. By default, the URL's scheme.")
    scratch: Path | None = Field(None, description="A folder for the keys' hashes. By default, the temporary one.")
    force: bool = Field(False, description="Replace --out even if it has been edited.")
