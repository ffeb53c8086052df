"""The FeatureIDs of deleted users, whose embeddings no checkpoint and no later bundle may hold."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from rankd.durable import replacing
from rankd.features.ids import feature_id
from rankd_training.online.journal.files import JournalFiles

_FILE = "forgotten.npy"


def forgotten_ids(files: JournalFiles) -> NDArray[np.uint64]:
    """In the order of their deletion. All are kept, because a refit meets those users again in the data files."""
    return np.asarray(np.load(path) if (path := files.folder / _FILE).exists() else [], np.uint64)


def note_forgotten(files: JournalFiles, namespaces: Collection[str]) -> None:
    """Add the users who are about to be purged from the journal's files."""
    if ids := [feature_id(namespace, user) for user in files.state.deleted for namespace in namespaces]:
        every = np.concatenate([forgotten_ids(files), np.array(ids, np.uint64)])
        with replacing(files.folder / _FILE) as draft:
            np.save(draft, every)
