"""The JSON that the endpoint takes and gives."""

import math
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from fastapi import HTTPException
from pydantic import Field
from pydantic_core import core_schema, to_json

from graphshard.launcher.api.scoring.questions import Answer, Question
from graphshard.launcher.endpoint.config import EndpointConfig, Limits, Unknown
from graphshard.trainer.config.settings import DEFAULT_TOP_K

_PARTNERS_PER_ID = 100  # a request may ask for this many partners for each ID that --max-ids allows
_INT64 = range(-(2**63), 2**63)
_EXACT_AS_FLOAT = range(-(2**53), 2**53)


def _must_be(wanted: str) -> pydantic.GetPydanticSchema:
    """Gives a union one error, in place of one for each of its members."""
    return pydantic.GetPydanticSchema(
        lambda kind, handler: core_schema.custom_error_schema(
            handler(kind), "wrong_type", custom_error_message=f"Input should be {wanted}"
        )
    )


Ids = Annotated[list[Annotated[int | str, _must_be("an integer or text")]], Field(min_length=1)]
Time = int | float | str | None
Scalar = bool | int | float | str | None
Cell = Annotated[Scalar | list[Scalar], _must_be("a number, text, true, false, null or a list of those")]
Tables = dict[str, list[dict[str, Cell]]]
Columns = dict[str, list[Any]]


class _Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid")

    unknown: Unknown | None = Field(None, description="For an ID that nothing describes. By default, as --unknown.")


class PredictBody(_Body):
    """Give `ids`, or `src` and `dst`."""

    ids: Ids | None = Field(None, description="The nodes or small graphs to label, or to find partners for.")
    src: Ids | None = Field(None, description="Each pair's source.")
    dst: Ids | None = Field(None, description="Each pair's destination.")
    time: Annotated[Time | list[Time], _must_be("a date, a number or a list of those")] = Field(
        None, description="When to forecast, for all or for each."
    )
    relation: Annotated[str | list[str] | None, _must_be("a name or a list of names")] = Field(
        None, description="For a model of several edge types: the type, for all or for each."
    )
    top_k: int | None = Field(None, ge=1, description="For a link model's `ids`: how many partners.")
    new: Tables | None = Field(None, description="Rows that the parts lack, by table. Only this request sees them.")

    @pydantic.model_validator(mode="after")
    def _check(self) -> "PredictBody":
        is_pairs = self.src and self.dst and not self.ids
        is_nodes = self.ids and not (self.src or self.dst)
        if not (is_pairs or is_nodes):
            raise ValueError("Give `ids`, or else both `src` and `dst`")
        return self


class RowsBody(_Body):
    new: Tables = Field(description="Rows that the parts lack, by table. Every later request sees them.")
    key: str | None = Field(None, max_length=200, description="Names these rows, so that a retry keeps them only once.")


class Predictions(pydantic.BaseModel):
    predictions: list[dict[str, Any]] = Field(description="The rows of `graphshard predict`. NaN is written as null.")
    skipped: list[int | str] = Field([], description="The unknown IDs that were left out, if any were.")
    warnings: list[str] = Field([], description="What was assumed, if anything was.")


class Kept(pydantic.BaseModel):
    kept_rows: int = Field(description="How many rows are now kept in all.")
    warnings: list[str] = Field(default=[], description="What was assumed, if anything was.")


class Health(pydantic.BaseModel):
    status: Literal["ok", "stalled"]


class Status(pydantic.BaseModel):
    run: str = Field(description="The folder of the run that is answering.")
    graph: str = Field(description="The fingerprint of its parts.")
    task: str
    kept_rows: int
    started: pydantic.AwareDatetime = Field(description="When this process started. It has no row from before then.")
    reloads: int = Field(description="How many have ended, whether they succeeded or not.")
    reload_error: str | None = Field(description="Why the last one failed, if it did.")


class Refusal(pydantic.BaseModel):
    detail: str = Field(description="The cause and the remedy.")


B = TypeVar("B", bound=_Body)


def read_question(text: bytes, config: EndpointConfig) -> Question:
    """The question in a body of POST /predict. Raises an HTTPException if it is malformed or past a limit."""
    body = parse(PredictBody, text)
    count = max(len(ids or ()) for ids in (body.ids, body.src, body.dst))
    if count > config.max_ids:
        raise HTTPException(413, f"There are {count:,} IDs or pairs, and --max-ids is {config.max_ids:,}. Send fewer.")
    most_partners = _PARTNERS_PER_ID * config.max_ids
    if count * (body.top_k or DEFAULT_TOP_K) > most_partners:
        raise HTTPException(413, f"A request gets at most {most_partners:,} partners. Send fewer IDs, or lower top_k.")
    return Question(
        ids=_id_column(body.ids),
        src=_id_column(body.src),
        dst=_id_column(body.dst),
        time=_of_one_type(body.time) if isinstance(body.time, list) else body.time,
        relation=body.relation,
        top_k=body.top_k,
        new=tables_of(body.new, config) if body.new else None,
        unknown=body.unknown or config.unknown,
    )


def tables_of(new: Tables, limits: Limits) -> dict[str, Columns]:
    """The tables that have rows, by column. A cell that a row leaves out is empty."""
    names = {table: dict.fromkeys(name for row in rows for name in row) for table, rows in new.items() if rows}
    # Rows that each name other columns would make a table far larger than the body.
    cells = sum(len(new[table]) * len(names[table]) for table in names)
    if cells > limits.body_bytes:
        raise HTTPException(
            413, f"`new` has {cells:,} cells with the empty ones, and the limit is {limits.body_bytes:,}. Send fewer."
        )
    return {
        table: {name: _of_one_type([row.get(name) for row in new[table]]) for name in names[table]} for table in names
    }


def write_answer(answer: Answer) -> bytes:
    """The answer as `Predictions`. Integers keep all their digits, and NaN and infinity become null."""
    content = {"predictions": answer.table.to_pylist()}
    if answer.skipped:
        content["skipped"] = answer.skipped
    if answer.remarks:
        content["warnings"] = answer.remarks
    return to_json(content, inf_nan_mode="null")


def parse(kind: type[B], text: bytes) -> B:
    """The body in `text`. Raises an HTTPException that names the first fault."""
    try:
        return kind.model_validate_json(text)
    except pydantic.ValidationError as failure:
        error = failure.errors(include_url=False, include_context=False, include_input=False)[0]
    problem = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        problem = f"There is no such field. There are {', '.join(sorted(kind.model_fields))}"
    place = ".".join(str(step)[:100] for step in error["loc"]) or "The body"
    raise HTTPException(400 if error["type"] == "json_invalid" else 422, f"{place}: {problem}.")


def _id_column(ids: list[int | str] | None) -> list[Any] | None:
    """Hashed IDs may need all 64 bits, and must still come back as integers."""
    if ids and all(isinstance(value, int) and 0 <= value < 2**64 for value in ids):
        return ids
    return ids and _of_one_type(ids)


def _of_one_type(values: list[Any]) -> list[Any]:
    """JSON has no column types. Values that no one type holds exactly become text, as they would be in a CSV file."""
    kinds = {type(value) for value in values} - {type(None)}
    exact = _EXACT_AS_FLOAT if float in kinds else _INT64
    is_uniform = len(kinds) <= 1 or kinds == {int, float}
    if list in kinds or (is_uniform and all(value in exact for value in values if type(value) is int)):
        return values
    return [_as_text(value) for value in values]


def _as_text(value: Scalar) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return None if isinstance(value, float) and math.isnan(value) else to_json(value).decode()
