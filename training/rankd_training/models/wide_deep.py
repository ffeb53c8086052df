"""Wide & Deep (Cheng et al. 2016) adds a linear term with named feature crosses to an MLP."""

from pydantic import PositiveInt
from torch import Tensor

from rankd.errors import RankdError, suggest
from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.hashed import HashedPairs
from rankd_training.models.network import DeepConfig, OverFields


class WideDeep(OverFields):
    class Config(DeepConfig):
        crosses: tuple[tuple[str, str], ...] = ()
        """The pairs of fields that the wide part crosses, such as `[["user_id", "section"]]`. Each pair of their values
        gets a hashed weight.
        """
        buckets: PositiveInt = 2**20
        """The number of weights that the crossed values are hashed into."""

        def keyed(self) -> bool:
            return bool(self.crosses)

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        for name in (name for cross in config.crosses for name in cross if name not in sizes.names):
            raise RankdError(f'crosses has "{name}", which is no embedded field; {suggest(name, list(sizes.names))}')
        # A name that both sides have means the user's when it is first in its cross, and the item's when it is second.
        last = {name: k for k, name in enumerate(sizes.names)}
        crosses = [(sizes.names.index(a), last[b]) for a, b in config.crosses]
        self.crosses = HashedPairs(sizes, config.buckets, crosses) if crosses else None
        self.deep = self.tower(config)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        logits: Tensor = self.deep(fields, [user], [item])
        return logits if self.crosses is None else logits + self.crosses(fields)
