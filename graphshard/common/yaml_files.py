"""Reads YAML settings as text, within limits on size, depth and aliases."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from graphshard.errors import InputError

MAX_YAML_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 1_000_000  # once aliases are expanded


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for pydantic to type, so a column named `no` or `007` keeps its name."""

    def construct_scalar(self, node: Any) -> Any:
        is_null = node.style is None and node.value in ("", "~", "null")
        return None if is_null else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


@dataclass
class _OpenCollection:
    """A list or mapping whose end the parser has not reached."""

    anchor: str | None
    values_before: int
    deepest_child: int = 0


def read_small_file(path: Path) -> bytes:
    """The bytes of a settings file. Raises InputError if it is over 1 MiB."""
    with open(path, "rb") as file:
        content = file.read(MAX_YAML_BYTES + 1)
    if len(content) > MAX_YAML_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large for a settings file. Is it the right file?")
    return content


def require_bounded(text: str | bytes, origin: object) -> None:
    """Refuse YAML that is too deep or too large with its aliases expanded, without expanding them."""
    anchored: dict[str | None, tuple[int, int]] = {}  # each anchor's number of values, and its depth
    open_nodes = [_OpenCollection(None, 0)]
    values = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth = 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append(_OpenCollection(event.anchor, values))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = open_nodes.pop()
            depth = closed.deepest_child + 1
            anchored[closed.anchor] = (values - closed.values_before, depth)
        elif isinstance(event, yaml.AliasEvent):
            size, depth = anchored.get(event.anchor, (1, 0))
            values += size
        else:
            values += 1
        open_nodes[-1].deepest_child = max(open_nodes[-1].deepest_child, depth)
        if len(open_nodes) + depth > MAX_DEPTH + 1 or values > MAX_VALUES:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise InputError(
                f"{origin}, line {line}: the YAML is nested over {MAX_DEPTH} deep, or its aliases expand to over "
                f"{MAX_VALUES:,} values. Write the settings out plainly."
            )


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a YAML file, with every scalar as text or None."""
    try:
        text = read_small_file(path)
        require_bounded(text, path)
        content = yaml.load(text, _TextLoader)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        detail = str(error).replace('in "<byte string>", ', "at ")
        if b"://" in text:  # a URL may hold a password, so the quoted lines are left out
            detail = re.sub(r":\n    .*\n +\^", "", detail)
        detail = " ".join(detail.split())
        raise InputError(f"{path} is not valid YAML: {detail}") from None
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold `name: value` lines.")
    return content
