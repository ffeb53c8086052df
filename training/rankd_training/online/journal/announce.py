"""What the workers must know of the config. They read it from the store, since `serve` needs no config."""

from rankd.store.announcing import announce_types
from rankd.store.counting import OnlineCounters
from rankd.store.feature_store import FeatureStore
from rankd_training.config import Config


async def announce(store: FeatureStore, config: Config) -> None:
    await OnlineCounters(store).count_by(config.counted())
    await announce_types(store, config.event_types(), config.event_columns())
