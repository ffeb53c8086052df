"""All that the hourly loop needs to go on with one model, in one file that is replaced whole."""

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

from rankd.durable import remove_drafts, replacing
from rankd.errors import RankdError
from rankd.features.schema import Schema
from rankd_training.config import Config
from rankd_training.fit.states import NetworkMismatch, restore_trainer, trainer_state
from rankd_training.fit.table import without_ids
from rankd_training.models.network import NetworkConfig
from rankd_training.online.loop import LoopState, OnlineLoop

FORMAT = 2  # format 1 lacks some keys, which have defaults
_DAMAGE = ValueError, KeyError, EOFError, zipfile.BadZipFile
_SCHEDULE = set(NetworkConfig.model_fields) - {"type", "dim", "res_embedding"}  # a trained model can take these on


class JournalPosition(BaseModel):
    """Where the loop is in the journal."""

    until: int = 0  # the end of the last period
    carried_from: int = 0  # its start
    draft: str | None = None  # a bundle that passed the gate, which may not have been published yet
    periods: Counter[str] = Counter()  # by outcome
    events: Counter[str] = Counter()
    calibration: float | None = None
    withdrawn: list[str] = []  # the rolled-back versions that this model is known not to descend from
    rewinds: int = 0  # how many of the journal's have been applied to `until`


class _Metadata(BaseModel):
    format: int = FORMAT
    recipe: dict[str, Any]
    clicks: dict[str, Any] | None = None  # what counts as a click; format 1 does not say
    features: Schema
    standing: LoopState
    place: JournalPosition


class _FormatVersion(BaseModel):
    format: int


class Checkpoint:
    """The present one, and those of the last published versions, from which learning goes on after a rollback."""

    def __init__(self, state: Path, config: Config, name: str) -> None:
        self._config, self._name, self.path = config, name, state / "models" / name / "checkpoint.npz"
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def save(self, loop: OnlineLoop, place: JournalPosition) -> None:
        about = _Metadata(
            recipe=self._recipe(), clicks=self._clicks(), features=loop.schema, standing=loop.standing, place=place
        )
        arrays: dict[str, Any] = trainer_state(loop.trainer) if loop.trainer else {}
        remove_drafts(self.path.parent)
        with replacing(self.path) as draft:
            np.savez(draft, about=np.frombuffer(about.model_dump_json().encode(), np.uint8), **arrays)

    def archive(self, version: str, kept: Collection[str], published: Collection[str]) -> None:
        """Keep the present checkpoint as this version's, and remove those of `published` versions that are not `kept`.

        A few others stay, since they may be of versions in another models store.
        """
        with replacing(self.path.with_name(f"{version}.npz")) as draft:
            shutil.copyfile(self.path, draft)
        others = sorted(path for path in self.path.parent.glob("*Z.npz") if path.stem not in kept)
        for path in others:
            if path.stem in published or path not in others[-2:]:
                path.unlink()

    def place(self) -> JournalPosition:
        """The place alone; that of a new model if the checkpoint cannot be read."""
        with suppress(OSError, *_DAMAGE), self.path.open("rb") as opened, np.load(opened) as file:
            return _Metadata.model_validate_json(file["about"].tobytes()).place
        return JournalPosition()

    def load(self, version: str | None = None) -> tuple[OnlineLoop | None, JournalPosition]:
        """The present one, or a version's. No loop if there is none, or if the config now asks for another model."""
        if not (path := self.path.with_name(f"{version}.npz") if version else self.path).exists():
            return None, JournalPosition()
        try:
            with path.open("rb") as opened, np.load(opened) as file:
                text = file["about"].tobytes()
                if (found := _FormatVersion.model_validate_json(text).format) > FORMAT:
                    raise RankdError(f"{path} has format {found} and this rankd reads {FORMAT}; upgrade rankd.")
                about = _Metadata.model_validate_json(text)
                if about.recipe != self._recipe() or about.clicks not in (None, self._clicks()):
                    return None, about.place
                trainer = restore_trainer(dict(file)) if "trainer" in file else None
        except NetworkMismatch:
            raise RankdError(f"{path} is of a network whose code has changed; remove it to fit again.") from None
        except _DAMAGE:
            raise RankdError(f"{path} is damaged; remove it to fit again from the files and the journal.") from None
        loop = OnlineLoop(about.features, self._config.models[self._name])
        loop.trainer, loop.standing = trainer, about.standing
        if trainer:
            trainer.config = loop.config
        return loop, about.place

    def _clicks(self) -> dict[str, Any]:
        return self._config.data.model_dump(include={"impression", "click", "threshold"})

    def _recipe(self) -> dict[str, Any]:
        config = self._config

        def dump(section: BaseModel, **options: Any) -> dict[str, Any]:
            return section.model_dump(mode="json", exclude_defaults=True, **options)

        return {
            "fields": {f"{field.side}.{field.name}": dump(field) for field in config.fields},
            "data": dump(config.data, include={"user_id", "item_id", "label"}),
            "labels": [dump(head) for head in config.heads],
            "history": dump(config.history),
            "counters": dump(config.counters),
            "model": dump(config.models[self._name], exclude=_SCHEDULE),
        }


def forget_everywhere(state: Path, ids: NDArray[np.uint64]) -> None:
    """Remove these FeatureIDs' embeddings from every checkpoint. A damaged one is named when it is used."""
    for path in state.glob("models/*/[!.]*.npz"):
        with suppress(*_DAMAGE), path.open("rb") as opened, np.load(opened) as file:
            if np.isin(ids, np.concatenate([file["table/ids"], file["table/waiting"]["id"]])).any():
                arrays: dict[str, Any] = dict(file)
                table = {name.removeprefix("table/"): arrays[name] for name in arrays if name.startswith("table/")}
                arrays |= {f"table/{name}": array for name, array in without_ids(table, ids).items()}
                with replacing(path) as draft:
                    np.savez(draft, **arrays)
