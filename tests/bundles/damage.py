"""Ways in which a bundle goes wrong."""

import json
import shutil

import numpy as np

from rankd.bundles.manifest import file_hash
from rankd.registry.versions import ModelRegistry


def republish(models, change=None):
    """Publish the oldest version of "main" again, after a change to its files."""
    store = ModelRegistry(models)
    with store.draft("main") as draft:
        shutil.copytree(store.path("main", store.versions("main")[0]), draft, dirs_exist_ok=True)
        if change:
            change(draft)
        return store.publish(draft)


def edit_manifest(folder, **changes):
    manifest = json.loads((folder / "manifest.json").read_text())
    files = {name: file_hash(folder / name) for name in manifest["files"]}
    (folder / "manifest.json").write_text(json.dumps(manifest | {"files": files} | changes))


def rewrite(folder, name, change):
    """With a hash that matches, so that only a later check can tell."""
    np.save(folder / name, change(np.load(folder / name)), allow_pickle=True)
    edit_manifest(folder)


def without_history(folder):
    features = json.loads((folder / "manifest.json").read_text())["features"]
    edit_manifest(folder, features=features | {"history_fields": []})


def truncated(folder):
    (folder / "embeddings.npy").write_bytes((folder / "embeddings.npy").read_bytes()[:-100])


DAMAGE = {
    "hash": truncated,
    "missing": lambda folder: (folder / "model.onnx").unlink(),
    "damaged": lambda folder: (folder / "manifest.json").write_text("{"),
    "format 3": lambda folder: edit_manifest(folder, format=3),
    "probe": lambda folder: rewrite(folder, "embeddings.npy", lambda table: -table),
    "NaN": lambda folder: rewrite(folder, "embeddings.npy", lambda table: np.vstack([table[:-1], table[-1] * np.nan])),
    "do not match": lambda folder: rewrite(folder, "vocabulary.npy", lambda ids: ids[1:]),
    "history.rows, which its schema lacks": without_history,
    "cannot be opened": lambda folder: rewrite(folder, "vocabulary.npy", lambda ids: ids.astype(object)),  # a pickle
}
