"""`--text-model` stores what sentence-transformers gives, whatever the batch, and runs nothing that a model brings."""

import importlib.util
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch

import graphshard as gs
from graphshard.partition.encode import sentences
from tests.partition.encode.test_encode import by_column
from tests.partition.encode.test_fitting import with_encode
from tests.partition.values.test_labels import node_table
from tests.support import cut_files, read_back

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TITLES = ["Ministry of Health", "", "The Late Show", "Café Zürich", "Ministry of Health", "word " * 80, "NULL", "=1+1"]
FILES = with_encode(node_table(title=TITLES), "{title: text}")


@pytest.fixture(scope="module")
def folder():
    pytest.importorskip("sentence_transformers")
    try:
        return sentences._folder_of(NAME)
    except gs.InputError as error:
        pytest.skip(str(error))


def titles(parts):
    return by_column(read_back(parts))["title:text"]


def test_rows_are_the_models_vectors_and_like_takes_its_model(tmp_path, folder):
    from sentence_transformers import SentenceTransformer

    parts = cut_files(tmp_path, FILES, text_model=NAME, feature_dtype="float16")
    expected = SentenceTransformer(str(folder), device="cpu").encode(TITLES)
    expected[[1, 6]] = 0
    np.testing.assert_allclose(titles(parts), expected, atol=2.5e-4)
    later = cut_files(tmp_path, with_encode(node_table(title=TITLES[::-1]), "null"), like=parts)
    assert np.array_equal(titles(later), titles(parts)[::-1])

    with pytest.raises(gs.InputError, match=r"column 'title' was hashed, and .* now gives other vectors"):
        cut_files(tmp_path, FILES, like=cut_files(tmp_path, FILES), text_model=NAME)
    with pytest.raises(gs.InputError, match="found no column of text"):
        cut_files(tmp_path, node_table(title=TITLES), text_model=NAME)


def test_a_vector_has_the_same_bits_in_any_batch_and_on_any_threads(folder):
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(["red", "shoe", "of", "Paris"], size)) for size in random.integers(1, 20, 24)]
    cells = pa.array(texts, pa.large_string())
    model = sentences.text_model(NAME)
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if threads > 1 else 2)
    try:
        together = model.vectors(cells)
    finally:
        torch.set_num_threads(threads)
    assert together.tobytes() == b"".join(model.vectors(cells[row : row + 1]).tobytes() for row in range(len(cells)))


def test_a_model_with_a_pickle_or_code_of_its_own_is_refused(tmp_path, folder):
    model = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save({}, model / "pytorch_model.bin")
    with pytest.raises(gs.InputError, match="is a pickle"):
        cut_files(tmp_path, FILES, text_model=str(model))

    (model / "pytorch_model.bin").unlink()
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nclass Own: ...")
    (model / "modules.json").write_text(json.dumps([{"idx": 0, "name": "0", "path": "", "type": "own.Own"}]))
    with pytest.raises(gs.InputError, match=r"Cannot load the text model .* no code of its own"):
        cut_files(tmp_path, FILES, text_model=str(model))
    assert not (tmp_path / "ran").exists()


def test_without_the_extra_it_says_what_to_install(tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "sentence_transformers" and find_spec(name))
    with pytest.raises(gs.InputError, match=r"pip install 'graphshard\[text\]'"):
        cut_files(tmp_path, FILES, text_model=str(tmp_path))
