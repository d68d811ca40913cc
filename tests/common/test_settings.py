import pytest

from graphshard.common.settings import validate
from graphshard.errors import InputError
from graphshard.partition.config.spec import GraphSpec


@pytest.mark.parametrize("key", ["size[2]", ""])
def test_an_unknown_key_is_named_whatever_it_holds(key):
    with pytest.raises(InputError) as raised:
        validate(GraphSpec, {key: 1}, "graph.yaml")
    assert str(raised.value).startswith(f"graph.yaml: {key}: no such setting")
