"""What the workers must know of the config. They read it from the store, since `serve` needs no config."""

from rankd.store.announcing import announce_types
from rankd.store.contract import Store
from rankd.store.counting import Counters
from rankd_training.config import Config


async def announce(store: Store, config: Config) -> None:
    await Counters(store).count_by(config.counted())
    await announce_types(store, config.event_types(), config.event_columns())
