"""`rankd load` and `rankd restore` for a whole project: the checks on its store and state around each command.

`load.py` and `restore.py` write the data itself.
"""

from rankd.binding import StoreBinding, read_binding, store_exists, store_name
from rankd.errors import RankdError, StoreUnavailable
from rankd.store.feature_store import FeatureStore
from rankd_training.jobs.load import load
from rankd_training.jobs.restore import restore
from rankd_training.online.project import Project


def load_project(project: Project) -> dict[str, int]:
    """Load the config's files into the store, and return what `rankd load --json` prints.

    It needs no lease, since it takes nothing out of the store. It may also fill a store that the trainer does not use.
    """
    settings, state = project.settings, project.state
    state.pull(lambda key: not key.startswith("models/"))
    is_own_store = project.is_own_store()
    counts = load(project.config, settings.store, project.progress, project.clock, settings.journal_mb, state.folder)
    if is_own_store:
        project.bind_to_store()
    else:
        project.progress.say(f"{store_name(settings.store)} is loaded, but the trainer learns from another store.")
    return counts


def restore_project(project: Project) -> dict[str, int]:
    """Rebuild the store from the journal's files, and return what `rankd restore --json` prints.

    From then on the state belongs to this store, even if it belonged to another.
    """
    project.state.pull()
    binding = read_binding(project.state.folder)
    if binding is None:
        raise RankdError(
            f"{project.state.folder} holds no journal to restore from; `rankd load` fills a store from the files."
        )
    if not project.is_own_store():
        _drain_former_store(project, binding)
    with project.leased(moving_from=binding), project.journal() as files:
        project.drain(files)
        counts = project.on_store(lambda store: restore(store, files, project.config, project.progress))
        if not project.on_store(FeatureStore.is_filled):  # the journal's files held none of the store's contents
            loaded = load_project(project)
            counts |= {name: counts[name] + loaded[name] for name in counts if name in loaded}
        project.drain(files)
    return counts


def _drain_former_store(project: Project, binding: StoreBinding) -> None:
    """Drain the store that the project is leaving, so that the events and deletions that wait there move with it."""
    if not (binding.store and store_exists(binding.store)):
        return
    settings = project.settings.model_copy(update={"store": binding.store})
    former = Project(project.config, settings, project.progress, project.clock)
    try:
        with former.leased(), former.journal() as files:
            former.drain(files, free_store=False)
    except StoreUnavailable as error:
        project.progress.say(f"What {binding.store} has received since its last drain is left behind. {error}")
