"""The files of a bundle, and the manifest that describes them."""

import hashlib
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from xxhash import xxh3_128

from rankd.errors import RankdError
from rankd.features.schema import Schema

FORMAT = 2  # format 1 lacks some keys, which have defaults
MANIFEST = "manifest.json"
EMBEDDINGS = "embeddings.npy"
ROW_STARTS = "row_starts.npy"  # only for an embedding table with narrow rows
VOCABULARY = "vocabulary.npy"
EXPLAIN_GRAPH = "explain.onnx"  # the part of the network that computes the outputs in `Manifest.explains`
PROBES = "probes.npz"  # each probe's inputs as "<probe>/<input name>", and its scores as "<probe>/<precision>"

Precision = Literal["float32", "int8"]
GRAPHS: dict[Precision, str] = {"float32": "model.onnx", "int8": "model.int8.onnx"}


class BrokenBundle(RankdError):
    """A bundle is damaged, incomplete or of another format, and cannot be served."""


class FileFit(BaseModel):
    """The result of the training on files that a model started from. The gate compares the next such run with it."""

    quality: float | None  # on its test rows, from 0.5 for chance to 1
    noise: float  # the standard error of `quality`
    click_rate: float
    rows: int
    until: int  # the time of its last row, or 0


class Manifest(BaseModel):
    """The contents of manifest.json: what the model reads, how it was trained, and what its files must hash to."""

    format: int = FORMAT
    type: str  # the architecture, such as "fibinet"
    created_at: int
    features: Schema
    precision: Precision  # what is served by default
    probabilities: bool  # whether its scores are probabilities, which they are not after training on drawn negatives
    formula: str | None = None
    places: list[int] | None = None  # for a table with narrow rows, the place of each column in a stored row
    explains: dict[str, list[str]] = {}  # the outputs of explain.onnx, each with its entries' names if they have any
    learned_until: int | None = None  # the end of the journal's last period that it has learned
    gate_from: tuple[int, str] | None = None  # the time and request where that period's unlearned gate rows begin
    file_fit: FileFit | None = None
    learned_rows: int = 0
    needs_load: bool = False  # it learned from users, items, histories or counters that a new store lacks
    settings: dict[str, Any]
    metrics: dict[str, Any]
    files: dict[str, str]  # each file's XXH3-128, by its name

    @property
    def knows_until(self) -> int:
        """The moment up to which it has learned, from the journal or from files; 0 if that is not known."""
        return self.learned_until or (self.file_fit.until if self.file_fit else 0)


class _AnyManifest(BaseModel):
    """The one field that a manifest of any format has."""

    format: int


def file_hash(path: Path) -> str:
    """A checksum against damage. A cryptographic hash would add nothing, since the manifest is not signed."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def read_manifest(folder: Path) -> Manifest:
    """Read a bundle's manifest. One that is missing, damaged or of a later format raises BrokenBundle."""
    try:
        text = (folder / MANIFEST).read_bytes()
        if (found := _AnyManifest.model_validate_json(text).format) > FORMAT:
            raise BrokenBundle(f"{folder} has format {found} and this rankd reads up to {FORMAT}; upgrade rankd.")
        return Manifest.model_validate_json(text)
    except OSError as error:
        raise BrokenBundle(f"{folder / MANIFEST}: {error.strerror}.") from None
    except ValidationError as error:
        raise BrokenBundle(f"{folder / MANIFEST} is damaged: {error.errors()[0]['msg']}.") from None


def check_files(folder: Path, manifest: Manifest) -> None:
    """Raise BrokenBundle unless every file that the bundle needs is there, with the hash in its manifest."""
    needed = {EMBEDDINGS, VOCABULARY, PROBES, GRAPHS["float32"], GRAPHS[manifest.precision]}
    if manifest.places:
        needed.add(ROW_STARTS)
    if manifest.explains:
        needed.add(EXPLAIN_GRAPH)
    for name in needed:
        if not (folder / name).is_file() or file_hash(folder / name) != manifest.files.get(name):
            raise BrokenBundle(f"{folder / name} is missing or does not match the hash in its manifest.")
