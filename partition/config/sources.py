"""What `file` and `database` may hold: paths, URLs, or a table that is already in memory."""

import os
import re
from typing import Annotated, Any

import pyarrow as pa
from pydantic import BeforeValidator, InstanceOf, SecretStr

VARIABLE = re.compile(r"\$\{(\w+)\}")  # in a database's URL, it stands for an environment variable
# A password runs to the last @ before the settings, since people do not escape theirs.
LOGIN = re.compile(r"[\w+.:-]+://[^:/?\[]*:(?P<password>((?!\?\w+=).)*)@", re.DOTALL)
_SECRET_SETTING = re.compile(
    r"(?i)(?<![^?&; ])(\w*(password|passwd|secret|token|private_?key)|pwd) *= *(?P<password>'[^']*'|[^&]*)&?"
)


class Frame:
    """A table in memory: a pandas or Polars DataFrame, an Arrow table, or anything else that exports Arrow."""

    __slots__ = ("name", "table")  # so that it can be packed. pydantic would dump a dataclass as a dict.

    def __init__(self, data: Any, name: str | None = None) -> None:
        """`name` stands for the table in messages. Raises ValueError if Arrow cannot hold a column."""
        try:
            self.table = _to_arrow(data)
        except pa.ArrowException as error:
            reasons = "; ".join(map(str, error.args))
            raise ValueError(f"each column of a table must hold values of one type ({reasons})") from None
        self.name = name or f"the {type(data).__name__} with columns ({', '.join(self.table.column_names[:4])})"

    def __str__(self) -> str:
        return self.name


def is_frame(value: Any) -> bool:
    """Whether `value` is a table in memory that `Frame` takes."""
    return hasattr(value, "__arrow_c_stream__") or _is_pandas(value)


def is_url(name: str) -> bool:
    return "://" in name


def passwords_in(url: str) -> list[str]:
    """The password before a URL's host, and those among its settings. A `VARIABLE` is none."""
    found = [LOGIN.match(url), *_SECRET_SETTING.finditer(url)]
    return [each["password"] for each in found if each and each["password"] and not _is_variable(each)]


def without_password(url: str) -> str:
    """The URL as messages and files may have it."""
    login = LOGIN.match(url)
    if login and not _is_variable(login):
        url = url[: login.start("password") - 1] + url[login.end("password") :]
    return _SECRET_SETTING.sub(lambda found: found[0] if _is_variable(found) else "", url).rstrip("?& ")


def _is_variable(found: re.Match[str]) -> bool:
    return bool(VARIABLE.fullmatch(found["password"]))


def _is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


def _to_arrow(data: Any) -> pa.Table:
    if not _is_pandas(data):
        return pa.table(data)
    has_named_index = any(name is not None for name in data.index.names)
    return pa.Table.from_pandas(data, preserve_index=has_named_index)


def _as_source(value: Any) -> Any:
    if is_frame(value):
        return Frame(value)
    if isinstance(value, list | tuple):
        return [_as_source(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_secret(value: Any) -> SecretStr:
    if isinstance(value, str | os.PathLike):
        return SecretStr(os.fspath(value))
    if not isinstance(value, SecretStr):
        raise ValueError("give a SQLite file, or a URL like postgresql://user@host/name")
    return value


DatabaseUrl = Annotated[SecretStr, BeforeValidator(_as_secret)]  # it may hold a password, so no dump shows it
Files = Annotated[str | list[str] | InstanceOf[Frame], BeforeValidator(_as_source)]
