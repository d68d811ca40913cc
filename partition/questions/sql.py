"""The user's SQL, and a DuckDB in which it can reach no file and no other table."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa

from graphshard.errors import InputError
from graphshard.partition.work import Work

_TOKEN = re.compile(r'"((?:[^"]|"")*)"|\w+|.', re.DOTALL)
_STARTS_OF_QUERIES = {"select", "from", "with", "values", "table", "pivot", "unpivot", "describe", "summarize", "show"}
_EXAMPLES = '"count(*) = 0", "sum(amount)" or "count(*) filter (where amount > 100)"'
_MEMORY_SHARE = 0.6  # of the spare memory, since DuckDB does not count all that it takes
_LEAST_THREAD_BYTES = 256 << 20


@contextmanager
def locked_database(folder: Path, work: Work) -> Iterator[duckdb.DuckDBPyConnection]:
    """An empty database within the memory that `work` has to spare, which spills into `folder`."""
    settings: dict[str, str | bool | int | float | list[str]] = {
        "memory_limit": f"{int(work.spare * _MEMORY_SHARE)}B",
        "threads": work.threads_for(_LEAST_THREAD_BYTES),
        "temp_directory": str(folder),
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
    }
    with duckdb.connect(config=settings) as database:
        database.execute("set enable_progress_bar = false")
        database.execute("set python_enable_replacements = false")  # or a name in SQL could mean a variable of ours
        database.execute("set enable_external_access = false")  # this cannot be undone
        try:
            yield database
        except duckdb.OutOfMemoryException as error:
            raise InputError(
                f"DuckDB ran out of room: {_first_line(error)} Raise --memory, or choose a larger --scratch."
            ) from None
        except duckdb.IOException as error:
            raise InputError(
                f"DuckDB cannot use its temporary files: {_first_line(error)} Choose another --scratch."
            ) from None


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class LabelSql:
    """The text of --label, which is known to be one expression with no query of its own.

    Attributes:
        words: Its words and quoted names, each once. Any of them may be a column.
    """

    def __init__(self, text: str, table: str) -> None:
        """`table` is the name by which it may call its rows."""
        self._table = table
        self._hints = ""
        try:
            self._text = str(duckdb.SQLExpression(text))
        except (duckdb.Error, UnicodeError) as error:
            raise InputError(
                f"--label is not one SQL expression: {_first_line(error)} Write it like {_EXAMPLES}."
            ) from None
        words = {}
        previous = ""
        for kind, token in _tokens(self._text):
            self._refuse_other_rows(previous, token[0].lower())
            if kind in (duckdb.token_type.identifier, duckdb.token_type.keyword):
                word = token[0] if token[1] is None else token[1].replace('""', '"')
                words[word.casefold()] = word
            previous = token[0].lower()
        self.words = list(words.values())

    def select(self, rows: str, group: str | None = None) -> str:
        """A query for the label of the SQL relation `rows`, or for each value of its column `group` with its label."""
        if group is None:
            return f"select ({self._text}\n) as label from {rows} as {quoted(self._table)}"
        return f"select {group}, ({self._text}\n) as label from {rows} as {quoted(self._table)} group by {group}"

    def of_no_rows(self, database: duckdb.DuckDBPyConnection, schema: pa.Schema, hints: list[str]) -> pa.Array:
        """The label of an empty window, as an array of one. `hints` are for any message on a mistake in the SQL.

        Call it while the database is empty: a label that names any other table then fails here.
        """
        self._hints = " ".join(hints)
        name = "graphshard nothing"
        spare = [pa.field(f"{name} {number}", pa.int64()) for number in range(2)]  # so that `columns(*)` gives several
        database.register(name, pa.schema([*schema, *spare]).empty_table())
        with self.blamed():
            result = database.sql(self.select(quoted(name))).to_arrow_table()
        database.unregister(name)
        if result.shape != (1, 1):
            raise InputError(f"--label must make one value of a window's rows, like {_EXAMPLES}.")
        return result.column(0).combine_chunks()

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Raise an InputError for any mistake that DuckDB finds in the context."""
        try:
            yield
        except (duckdb.OutOfMemoryException, duckdb.IOException):
            raise
        except duckdb.Error as error:
            raise InputError(f"--label {self._text!r} fails: {_first_line(error)} {self._hints}".rstrip()) from None

    def _refuse_other_rows(self, previous: str, token: str) -> None:
        if previous == "(" and token in _STARTS_OF_QUERIES:
            raise InputError(
                f"--label can read only the rows of {self._table} in its window, so it takes no query of its own. "
                f"Write it like {_EXAMPLES}. If `{token}` is a column, put it in double quotes."
            )
        if previous == ")" and token == "over":
            raise InputError("--label sees the rows of one node at one time, so it takes no OVER. Leave that out.")


def _tokens(text: str) -> Iterator[tuple[duckdb.token_type, re.Match[str]]]:
    """Each token's kind, and a match of its start whose group 1 is the inside of a quoted name."""
    encoded = text.encode()
    for offset, kind in duckdb.tokenize(text):
        token = _TOKEN.match(encoded[offset:].decode())
        if token and kind != duckdb.token_type.comment:
            yield kind, token


def _first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0].rstrip()
    return line if line.endswith((".", "?", "!")) else f"{line}."
