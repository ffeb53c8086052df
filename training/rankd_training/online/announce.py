"""Telling the workers what they must know of the config. They read it from the store, since `serve` needs no config."""

from rankd.features.schema import IMPRESSION
from rankd.store.event_type_config import announce_types
from rankd.store.feature_store import FeatureStore
from rankd.store.online_counters import OnlineCounters
from rankd_training.config import Config


async def announce(store: FeatureStore, config: Config) -> None:
    """Write to the store which fields have counters, and what each event type means."""
    await OnlineCounters(store).add_counted_fields(config.counted())
    counts_impressions = IMPRESSION in config.counted_for_users()
    await announce_types(store, config.event_types(), config.event_columns(), impression_histories=counts_impressions)
