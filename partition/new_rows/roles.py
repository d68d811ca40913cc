"""Describes how each table was read, for the manifest."""

from functools import partial

from graphshard.partition.graph.clock import RowTimes
from graphshard.partition.graph.edges import EdgeRows
from graphshard.partition.graph.node_times import keys_of_junctions
from graphshard.partition.graph.nodes import NodeSet
from graphshard.partition.graph.readers.edge_reader import EdgeReader
from graphshard.partition.graph.readers.inputs import Inputs
from graphshard.partition.graph.readers.node_reader import NodeReader
from graphshard.partition.store.manifest import NEVER, InputTable
from graphshard.partition.tables.numbers import feature_columns
from graphshard.partition.tables.table import Table
from graphshard.partition.workers.ranges import Ranges

# The fields of `InputTable`, by the questions of `Table.decided` that they answer.
_DECISIONS = {"order": "found_orders", "century": "first_years", "placeholders": "placeholder_days"}
_ORDER_EVIDENCE = "the rows that the parts were cut from have the {} first"


def describe_inputs(inputs: Inputs, nodes: list[NodeSet], tables: list[EdgeRows]) -> list[InputTable]:
    """The roles of each table's columns. Call it before times are inherited. An exchange."""
    described = []
    for node_reader, node_set in zip(inputs.node_readers, nodes, strict=True):
        spec = node_reader.spec
        roles = {"ids": node_reader.id_columns, "links": spec.links, "graph": spec.graph or ""}
        described.append(_describe(node_reader, node_set).model_copy(update=roles))
    keys = keys_of_junctions(nodes, tables)
    for edge_reader, table in zip(inputs.edge_readers, tables, strict=False):
        edge_roles = {
            "ids": edge_reader.end_columns,
            "relation": edge_reader.spec.relation or "",
            "weight": edge_reader.spec.weight or "",
            "reverse": edge_reader.spec.reverse,
            "key_ends": [int(key.ends != table.ends) for key in keys if key.name == table.name],
        }
        described.append(_describe(edge_reader, table).model_copy(update=edge_roles))
    return described


def with_decisions(described: list[InputTable], inputs: Inputs) -> list[InputTable]:
    """The result of `describe_inputs`, with what reading has since shown of the tables' dates."""
    completed = []
    for reader, roles in zip(inputs.table_readers, described, strict=True):
        found: dict[str, dict[str, object]] = {field: {} for field in _DECISIONS.values()}
        for table in reader.tables:
            for question, answer in sorted(table.notes().decisions.items()):
                topic, _, column = question.partition(" ")
                if topic in _DECISIONS:
                    found[_DECISIONS[topic]][column] = answer[0] if topic == "order" else answer
        completed.append(InputTable.model_validate(dict(roles) | found))
    return completed


def adopt_decisions(table: Table, roles: InputTable) -> None:
    """Make `table` read its dates as the stored rows' were read. A few rows could not show that by themselves."""
    answers: dict[str, object] = {f"midnights {roles.time}": roles.holds_days}
    for column, days in roles.placeholder_days.items():
        answers[f"placeholders {column}"] = days
    for column, order in roles.found_orders.items():
        answers[f"order {column}"] = (order, _ORDER_EVIDENCE.format("day" if order == "dmy" else "month"))
    for column, year in roles.first_years.items():
        answers[f"century {column}"] = year
    for question in answers:
        table.decided(question, partial(answers.get, question))


def _describe(reader: NodeReader | EdgeReader, rows: NodeSet | EdgeRows) -> InputTable:
    return InputTable(
        has_file=bool(reader.tables),
        features=feature_columns(reader.spec.features),
        time=reader.time or "",
        time_unit=reader.spec.time_unit,
        holds_days=rows.times is not None and _are_days(rows.times, rows.rows),
        date_order=reader.spec.date_order,
    )


def _are_days(times: RowTimes, rows: Ranges) -> bool:
    """Whether each known time is a whole day. An exchange."""
    has_instants = False
    for some in rows.slices():
        own = times.own[some]
        has_instants |= bool(((own == times.known[some]) & (own != NEVER)).any())
    return not rows.group.any(has_instants)
