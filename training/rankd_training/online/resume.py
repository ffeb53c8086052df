"""Choosing the model that a run starts from: the checkpoint, an earlier version's after a rollback, or a refit."""

from typing import NamedTuple

from rankd.registry.versions import ModelRegistry
from rankd_training.online.file_fit import fit_files
from rankd_training.online.gate import Verdict
from rankd_training.online.journal.deletions import deleted_feature_ids
from rankd_training.online.journal.files import JournalFiles
from rankd_training.online.loop import OnlineLoop
from rankd_training.online.periods import JournalPeriods
from rankd_training.online.project import Project
from rankd_training.online.publisher import Publisher
from rankd_training.samples.schemas import model_schema


class ResumedModel(NamedTuple):
    """The model to go on from. It has a verdict only if it is a refit that was published or rejected just now."""

    loop: OnlineLoop
    verdict: Verdict | None = None
    version: str | None = None


def resume(project: Project, publisher: Publisher, files: JournalFiles, periods: JournalPeriods) -> ResumedModel:
    """Load or refit the publisher's model, and set the publisher's position to where that model is in the journal."""
    loop, publisher.position = publisher.checkpoint.load()
    if loop and (rolled_back := unhandled_rollbacks(project.models, publisher)):
        loop = _roll_back(project, publisher, rolled_back)
    else:
        publisher.finish_interrupted_publish()
    if loop and (newest := _newest_version_if_unrelated(project.models, publisher.name, loop)):
        loop = _resume_from_version(publisher, newest)
    if loop is None:
        return _refit(project, publisher, files, periods)

    # A clock that was ahead has closed periods too early. The journal has reopened that time, and the model follows.
    position, rewinds = publisher.position, files.state.rewinds
    position.until = min([position.until, *rewinds[position.rewinds :]])
    position.carried_from = min(position.carried_from, position.until)
    position.rewinds = len(rewinds)
    return ResumedModel(loop)


def unhandled_rollbacks(models: ModelRegistry, publisher: Publisher) -> list[str]:
    """Return the rolled-back versions that the model in training may still descend from."""
    models.refresh()
    return [version for version in models.withdrawn(publisher.name) if version not in publisher.position.withdrawn]


def _roll_back(project: Project, publisher: Publisher, bad: list[str]) -> OnlineLoop | None:
    """Resume from the last version before the bad ones. Returns None if its checkpoint is no longer kept."""
    models, name = project.models, publisher.name
    versions = models.versions(name)
    first_bad = min((versions.index(version) for version in bad if version in versions), default=len(versions))
    models.withdraw(name, versions[first_bad:])  # this includes any that were published during the rollback
    good = models.not_withdrawn(name)
    project.progress.say(f"{name}: {', '.join(bad)} was rolled back; learning goes on from before it.")
    return _resume_from_version(publisher, good[-1]) if good else None


def _newest_version_if_unrelated(models: ModelRegistry, name: str, loop: OnlineLoop) -> str | None:
    """Return the newest version if it started from another fit to files than the checkpoint did.

    Such a checkpoint may come from a `rankd train` that published to another registry, and so never met this gate.
    """
    versions = models.not_withdrawn(name)
    if not versions or loop.state.refit:
        return None
    manifest = models.manifest(name, versions[-1])
    return versions[-1] if manifest and manifest.file_fit != loop.state.file_fit else None


def _resume_from_version(publisher: Publisher, version: str) -> OnlineLoop | None:
    """Make a version's archived checkpoint the current one. Returns None if there is none that fits the config."""
    loop, archived = publisher.checkpoint.load(version)
    if loop:
        publisher.start_at(archived.until)
        from_archive = {"carried_from": archived.carried_from, "rewinds": archived.rewinds}
        publisher.save_checkpoint(loop, publisher.position.model_copy(update=from_archive))
    return loop


def _refit(project: Project, publisher: Publisher, files: JournalFiles, periods: JournalPeriods) -> ResumedModel:
    """Start a new model: from the config's files if it has any, or else from nothing.

    A fit to files that passes the gate is published at once, unless it has periods to catch up on beside a live model.
    """
    config, name = project.config, publisher.name
    live = project.models.open_live(name)
    if not config.data.events:
        publisher.start_at(0)
        fields = [periods.with_vector_size(field) for field in config.fields]
        loop = OnlineLoop(model_schema(config, name, fields=fields), config.models[name])
        loop.state.refit = live is not None
        return ResumedModel(loop)

    project.progress.say(f"{name}: no checkpoint fits the config, so it starts from the files.")
    fitted = fit_files(config, name, project.progress, project.clock, live, with_vector_size=periods.with_vector_size)
    fitted.forget(deleted_feature_ids(files))
    publisher.start_at(fitted.until)
    loop, verdict = fitted.loop, fitted.verdict_before_catching_up(periods, live)
    if verdict.outcome == "rejected":
        loop.state.doubt = verdict.reason
        publisher.save_checkpoint(loop, publisher.position)
        return ResumedModel(loop, verdict)
    if live and periods.next_span(publisher.position, project.models.withdrawn(name).values()):
        publisher.save_checkpoint(loop, publisher.position)
        return ResumedModel(loop)
    with project.models.draft(name) as draft:
        fitted.export(draft, project.clock())
        return ResumedModel(loop, verdict, publisher.publish(loop, publisher.position, draft))
