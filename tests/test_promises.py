"""What every later release must keep: the public surface, and the files that this one stored."""

import dataclasses
import inspect
import json
import shutil

import pytest
import typer

import graphshard as gs
from graphshard.launcher.cli.main import build_app
from graphshard.partition.config.spec import EdgeSpec, GraphSpec, NodeSpec
from graphshard.server.rpc import graph_pb2
from tests.support import ROOT, cli, cut_files, losses, predict_here, read_back, train_here

FIXTURES = ROOT / "tests" / "fixtures"


def signature(function):
    parameters = [p for p in inspect.signature(function).parameters.values() if not p.name.startswith("_")]
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def python_surface():
    for name in gs.__all__:
        item = getattr(gs, name)
        is_made_by_users = inspect.isfunction(item) or name.endswith(("Loader", "Embeddings"))
        yield f"{name}{signature(item) if is_made_by_users else ''}"
        if inspect.isclass(item) and not issubclass(item, Exception):
            fields = [field.name for field in dataclasses.fields(item)] if dataclasses.is_dataclass(item) else []
            for member in sorted({*dir(item), *fields}):
                value = getattr(item, member, None)
                if not member.startswith("_"):
                    yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def other_surfaces():
    for name, command in typer.main.get_command(build_app()).commands.items():
        yield from (f"graphshard {name} {parameter.opts[0]}" for parameter in command.params)
    for place, spec in (("", GraphSpec), ("nodes.", NodeSpec), ("edges.", EdgeSpec)):
        yield from (f"graph.yaml {place}{field.alias or name}" for name, field in spec.model_fields.items())
    for service in graph_pb2.DESCRIPTOR.services_by_name.values():
        yield from (f"rpc {m.full_name}({m.input_type.name}) {m.output_type.name}" for m in service.methods)
    for message in (*graph_pb2.DESCRIPTOR.message_types_by_name.values(), graph_pb2.Arrays.Layout.DESCRIPTOR):
        yield from (f"message {message.name}.{f.name} = {f.number}, type {f.type}" for f in message.fields)


def test_the_public_surface_is_as_pinned():
    """Add a line to the file for what is new. A line may change only by gaining an optional argument."""
    assert [*python_surface(), *other_surfaces()] == (FIXTURES / "public_surface.txt").read_text().splitlines()


def contents(parts):
    graph = read_back(parts)
    return {"nodes": [vars(node) for node in graph.nodes], "edges": [vars(edge) for edge in graph.edges]}


@pytest.mark.parametrize(
    "name", ["format-1/typed", "format-1/small-graphs", "format-2/missing-cells", "format-3/embeddings-by-id"]
)
def test_released_parts_and_checkpoints_open(name, tmp_path):
    """`run` holds the first epoch of two. The fixtures must never be made again."""
    folder = shutil.copytree(FIXTURES / name, tmp_path / "copy")
    parts, run, expected = folder / "parts", folder / "run", json.loads((folder / "expected.json").read_text())
    assert "Every checksum matches" in cli("inspect --verify", parts).stdout
    assert contents(parts) == expected["contents"]

    rows = predict_here(parts, run)
    assert rows == [{**row, "score": pytest.approx(row["score"], abs=1e-5)} for row in expected["predictions"]]
    train_here(parts, run, **expected["settings"], epochs=2)
    assert losses(run) == pytest.approx(expected["losses"], abs=1e-5)


def test_a_released_checkpoint_carries_its_embeddings_by_id_without_its_parts(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-3/embeddings-by-id", tmp_path / "copy")
    expected = json.loads((folder / "expected.json").read_text())["predictions"]
    shutil.rmtree(folder / "parts")
    header, *rows = (folder / "nodes.csv").read_text().splitlines()
    files = {
        "nodes.csv": "\n".join([header, "newcomer,,", *rows[::-1]]),
        "edges.csv": (folder / "edges.csv").read_text(),
    }
    with pytest.warns(UserWarning, match="6 carried over, 1 new"):
        model = gs.load(folder / "run", graph=cut_files(tmp_path, files))
    found = model.predict([row["id"] for row in expected]).to_pylist()
    assert found == [{**row, "score": pytest.approx(row["score"], abs=1e-5)} for row in expected]
