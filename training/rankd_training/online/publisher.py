"""The loop's last two steps, publish and checkpoint, with their durable writes in an order that survives kill -9."""

from pathlib import Path

from rankd_training.online.checkpoint import Checkpoint, JournalPosition
from rankd_training.online.journal.files import JournalFiles
from rankd_training.online.loop import OnlineLoop
from rankd_training.online.project import Project

_ARCHIVED_VERSIONS = 3  # so many keep their checkpoint; after a rollback to an older version, the model is refitted


class Publisher:
    """Publishes one model's versions and saves its checkpoints. It holds the model's position in the journal."""

    def __init__(self, project: Project, name: str, files: JournalFiles) -> None:
        self._project = project
        self._files = files
        self.name = name
        self.checkpoint = Checkpoint(project.state.folder, project.config, name)
        self.position = self.checkpoint.read_position()
        # A long backlog publishes many versions at once. Pruning spares this one, so that a rollback can reach it.
        self._live_at_start = project.models.preferred(name)[:1]

    def start_at(self, until: int) -> None:
        """Move the position to `until`, for a model to which no earlier rollback or clock rewind applies."""
        self.position = self.position.model_copy(
            update={
                "until": until,
                "carried_from": until,
                "draft": None,
                "withdrawn": list(self._project.models.withdrawn(self.name)),
                "rewinds": len(self._files.state.rewinds),
            }
        )

    def publish(self, loop: OnlineLoop, position: JournalPosition, draft: Path) -> str:
        """Save the checkpoint, make the bundle in `draft` the newest version, and return that version.

        The checkpoint is written first and names the draft. If the process is killed in between, the next run finds the
        draft and publishes it, and does not learn the period again.
        """
        self._project.confirm_lease()
        self.save_checkpoint(loop, position.model_copy(update={"draft": draft.name}))
        return self._publish_draft(draft)

    def save_checkpoint(self, loop: OnlineLoop, position: JournalPosition) -> None:
        self.checkpoint.save(loop, position)
        self.position = position

    def finish_interrupted_publish(self) -> None:
        """Publish the draft that the checkpoint names, if an earlier run stopped before it did."""
        if self.position.draft:
            draft = self._project.models.root / self.name / self.position.draft
            if draft.is_dir():
                self._publish_draft(draft)

    def _publish_draft(self, draft: Path) -> str:
        """Publish the draft, keep a copy of its checkpoint for rollbacks, and prune old versions."""
        models, name = self._project.models, self.name
        version = models.publish(draft)
        archived = [*models.not_withdrawn(name)[-_ARCHIVED_VERSIONS:], *models.preferred(name)[:1]]
        self.checkpoint.archive(version, archived, models.versions(name))
        models.prune(name, self._project.config.retrain.keep_versions, self._live_at_start)
        return version
