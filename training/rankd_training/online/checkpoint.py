"""The checkpoint's file format: all that the hourly loop needs to go on with one model, in one .npz file.

The file is replaced atomically, so the model and its position in the journal always agree.
"""

import shutil
import zipfile
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from rankd.durable import atomic_write, remove_temporary_files
from rankd.errors import RankdError
from rankd.features.schema import Schema
from rankd_training.config import Config
from rankd_training.fit.states import NetworkMismatch, restore_trainer, trainer_state
from rankd_training.fit.table import without_ids
from rankd_training.models.network import NetworkConfig
from rankd_training.online.journal.join import PeriodSpan
from rankd_training.online.loop import OnlineLoop
from rankd_training.online.loop_state import LoopState

FORMAT = 3  # the earlier formats lack some keys, which have defaults
_DAMAGE_ERRORS = ValueError, KeyError, EOFError, zipfile.BadZipFile

# Settings such as learning rates apply to a trained model as it is. A change to any other asks for a refit.
_TRAINING_SETTINGS = set(NetworkConfig.model_fields) - {"type", "without", "dim", "res_embedding"}


class JournalPosition(BaseModel):
    """How far one model has learned the journal, with its totals so far. Checkpoints store these field names."""

    until: int = 0  # the watermark: the end of the last period that was learned
    carried_from: int = 0  # the start of that period, whose held-out rows are learned with the next
    draft: str | None = None  # the folder of a bundle that passed the gate, and may not have been published yet
    periods: Counter[str] = Counter()  # how many periods had each outcome
    events: Counter[str] = Counter()  # how many events had each attribution outcome
    calibration: float | None = None  # the live model's expected clicks over the real ones, as last measured
    withdrawn: list[str] = []  # the rolled-back versions that this model is known not to descend from
    rewinds: int = 0  # how many of the journal's clock rewinds have been applied to `until`

    def after(self, span: PeriodSpan) -> JournalPosition:
        """Return a copy that has moved to the end of the period."""
        return self.model_copy(update={"until": span.end, "carried_from": span.start, "draft": None}, deep=True)


class _CheckpointMetadata(BaseModel):
    """The JSON that a checkpoint holds under "about", beside the trainer's arrays."""

    format: int = FORMAT
    recipe: dict[str, Any]  # the parts of the config whose change asks for a refit
    clicks: dict[str, Any] | None = None  # what counts as a click; format 1 does not say
    features: Schema
    standing: LoopState
    place: JournalPosition


class _CheckpointFormat(BaseModel):
    """The one key that every format has. It is read first, so that a newer format is not taken for damage."""

    format: int


class Checkpoint:
    """One model's checkpoint files: the current one, and those of recent versions, to go on from after a rollback."""

    def __init__(self, state: Path, config: Config, name: str) -> None:
        self._config = config
        self._name = name
        self.path = state / "models" / name / "checkpoint.npz"
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def save(self, loop: OnlineLoop, position: JournalPosition) -> None:
        metadata = _CheckpointMetadata(
            recipe=self._recipe(), clicks=self._click_rule(), features=loop.schema, standing=loop.state, place=position
        )
        arrays: dict[str, Any] = trainer_state(loop.trainer) if loop.trainer else {}
        remove_temporary_files(self.path.parent)
        with atomic_write(self.path) as draft:
            np.savez(draft, about=np.frombuffer(metadata.model_dump_json().encode(), np.uint8), **arrays)

    def archive(self, version: str, kept: Collection[str], published: Collection[str]) -> None:
        """Copy the current checkpoint as this version's, and remove those of `published` versions that are not `kept`.

        Up to two checkpoints of unknown versions stay, since those may be in another registry.
        """
        with atomic_write(self.path.with_name(f"{version}.npz")) as draft:
            shutil.copyfile(self.path, draft)
        others = sorted(path for path in self.path.parent.glob("*Z.npz") if path.stem not in kept)
        for path in others:
            if path.stem in published or path not in others[-2:]:
                path.unlink()

    def read_position(self) -> JournalPosition:
        """Read the position without loading the model. It is a new model's if the checkpoint cannot be read."""
        with suppress(OSError, *_DAMAGE_ERRORS), self.path.open("rb") as opened, np.load(opened) as file:
            return _CheckpointMetadata.model_validate_json(file["about"].tobytes()).place
        return JournalPosition()

    def load(self, version: str | None = None) -> tuple[OnlineLoop | None, JournalPosition]:
        """Load the current checkpoint, or a version's.

        The loop is None if there is no such checkpoint, or if the config has changed in a way that asks for a refit.
        """
        path = self.path.with_name(f"{version}.npz") if version else self.path
        if not path.exists():
            return None, JournalPosition()
        try:
            with path.open("rb") as opened, np.load(opened) as file:
                text = file["about"].tobytes()
                if (found := _CheckpointFormat.model_validate_json(text).format) > FORMAT:
                    raise RankdError(f"{path} has format {found} and this rankd reads {FORMAT}; upgrade rankd.")
                metadata = _CheckpointMetadata.model_validate_json(text)
                if metadata.recipe != self._recipe() or metadata.clicks not in (None, self._click_rule()):
                    return None, metadata.place
                # A model that lacks the user's counters may go on, but one that reads them needs them to be kept.
                if metadata.features.user_counters and not self._config.counted_for_users():
                    return None, metadata.place
                trainer = restore_trainer(dict(file)) if "trainer" in file else None
        except NetworkMismatch:
            raise RankdError(f"{path} is of a network whose code has changed; remove it to fit again.") from None
        except _DAMAGE_ERRORS:
            raise RankdError(f"{path} is damaged; remove it to fit again from the files and the journal.") from None
        loop = OnlineLoop(metadata.features, self._config.models[self._name])
        loop.trainer = trainer
        loop.state = metadata.standing
        if trainer:
            trainer.config = loop.config  # changed training settings apply from now on
        return loop, metadata.place

    def _click_rule(self) -> dict[str, Any]:
        return self._config.data.model_dump(include={"impression", "click", "threshold"})

    def _recipe(self) -> dict[str, Any]:
        """Return the parts of the config that fix the model's features, labels and shape."""
        config = self._config

        def dump(section: BaseModel, **options: Any) -> dict[str, Any]:
            return section.model_dump(mode="json", exclude_defaults=True, **options)

        return {
            "fields": {f"{field.side}.{field.name}": dump(field) for field in config.fields},
            "data": dump(config.data, include={"user_id", "item_id", "label"}),
            "labels": [dump(head) for head in config.heads],
            "history": dump(config.history),
            "counters": dump(config.counters, exclude={"user"}),
            "model": dump(config.models[self._name], exclude=_TRAINING_SETTINGS),
        }


def forget_in_checkpoints(state: Path, ids: NDArray[np.uint64]) -> None:
    """Remove these FeatureIDs' embeddings from every checkpoint. A damaged one is skipped, and reported when loaded."""
    for path in state.glob("models/*/[!.]*.npz"):
        with suppress(*_DAMAGE_ERRORS), path.open("rb") as opened, np.load(opened) as file:
            if np.isin(ids, np.concatenate([file["table/ids"], file["table/waiting"]["id"]])).any():
                arrays: dict[str, Any] = dict(file)
                table = {name.removeprefix("table/"): arrays[name] for name in arrays if name.startswith("table/")}
                arrays |= {f"table/{name}": array for name, array in without_ids(table, ids).items()}
                with atomic_write(path) as draft:
                    np.savez(draft, **arrays)
