"""Text as sentence embeddings, from a sentence-transformers model. Only loading a model imports torch."""

import hashlib
import importlib.util
import threading
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphshard.errors import InputError
from graphshard.partition.store.encoders import Encoder
from graphshard.partition.tables.matrices import Matrix
from graphshard.partition.values.cells import mask

_DATA_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.safetensors"]  # neither code nor pickles
_STEPS = 2048  # in the range from 0 to 1. Their multiples are exact in float16.
_MOST_CHARACTERS = 20_000
_BATCH_SIZES = {"cpu": 32, "cuda": 128}
# Stored encoders depend on these, so they must never change.
_CHECK_SENTENCES = ["The Order of 31 May was sent back.", "Zürich, 東京"]


class TextModel:
    """Gives each text a vector of length 1.

    The last bits of a matrix product depend on its batch, its threads and its device. So the model runs in float64,
    and its results are rounded to steps that are 10**12 times as large as such differences.

    Attributes:
        name: As the user gave it.
        width: Of a vector.
        checksum: Equal for two models that give the same vectors.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._model = _load(name)
        self._lock = threading.Lock()  # a tokenizer serves one thread at a time
        checked = self._embed(_CHECK_SENTENCES)
        self.width = checked.shape[1]
        self.checksum = hashlib.sha256(checked.astype("<f4").tobytes()).hexdigest()[:16]

    def vectors(self, cells: pa.Array) -> np.ndarray:
        """A float32 row for each text cell, or zeros if it is null. Each distinct text is embedded once."""
        texts = pc.utf8_slice_codeunits(cells.drop_null(), 0, _MOST_CHARACTERS).dictionary_encode()
        rows = np.zeros((len(cells), self.width), np.float32)
        if len(texts):
            rows[mask(cells.is_valid())] = self._embed(texts.dictionary.to_pylist())[np.asarray(texts.indices)]
        return rows

    def _embed(self, texts: list[str]) -> np.ndarray:
        with self._lock:
            exact = self._model.encode(
                texts,
                batch_size=_BATCH_SIZES[self._model.device.type],
                normalize_embeddings=True,
                convert_to_tensor=True,
                show_progress_bar=False,
            )
        steps = np.rint(exact.cpu().numpy() * _STEPS).astype(np.int16)
        return steps.astype(np.float32) / _STEPS


@lru_cache(maxsize=1)
def text_model(name: str) -> TextModel:
    """The model in this folder, or of this name on Hugging Face."""
    return TextModel(name)


def with_text_model(encoder: Encoder, name: str | None, is_earlier: bool) -> Encoder:
    """A text column's encoder under --text-model `name`. That of a --like graph must go on giving the same vectors."""
    name = name or encoder.text_model
    if encoder.kind != "text" or not name:
        return encoder
    model = text_model(name)
    if is_earlier and model.checksum != encoder.text_checksum:
        before = f"embedded by {encoder.text_model}" if encoder.text_model else "hashed"
        raise InputError(
            f"In the --like graph, column {encoder.column!r} was {before}, and {name} now gives other vectors. Use "
            "the same model as then, or drop --like and train again."
        )
    return encoder.model_copy(update={"text_model": name, "text_checksum": model.checksum, "buckets": model.width})


def require_embedded_text(name: str | None, features: Iterable[Matrix | None]) -> None:
    """Refuse a --text-model that made none of a graph's features."""
    encoders = [encoder for matrix in features if matrix for encoder in matrix.encoders]
    if name and not any(encoder.text_model for encoder in encoders):
        raise InputError(
            "--text-model found no column of text. Give --encode auto, or name the column in `encode`, like "
            "{title: text}."
        )


def _load(name: str) -> Any:
    if not importlib.util.find_spec("sentence_transformers"):
        raise InputError("--text-model needs sentence-transformers. Run: pip install 'graphshard[text]'")
    folder = _folder_of(name)
    for pickled in folder.rglob("pytorch_model*.bin"):
        if not any(pickled.parent.glob("*.safetensors")):
            raise InputError(f"{pickled} is a pickle, which could run code. Save the model's weights as safetensors.")

    import torch
    from sentence_transformers import SentenceTransformer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        model = SentenceTransformer(
            str(folder), device=device, trust_remote_code=False, model_kwargs={"use_safetensors": True}
        )
    except Exception as error:  # the libraries raise many kinds for a file that is missing or damaged
        raise InputError(
            f"Cannot load the text model {name}: {_first_line(error)} Give a sentence-transformers model that has "
            "safetensors weights and no code of its own."
        ) from None
    return model.double()


def _folder_of(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    repository = name if "/" in name else f"sentence-transformers/{name}"
    try:
        return Path(snapshot_download(repository, allow_patterns=_DATA_FILES))
    except Exception as error:  # of the hub, the network or the disk
        raise InputError(
            f"The text model {name} is no folder here, and cannot be downloaded: {_first_line(error)} Give "
            "--text-model a folder, or a name on Hugging Face such as sentence-transformers/all-MiniLM-L6-v2."
        ) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].removesuffix(".") + "."
