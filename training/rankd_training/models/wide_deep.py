"""Wide & Deep (Cheng et al. 2016) adds a linear term with named feature crosses to an MLP."""

from pydantic import PositiveInt
from torch import Tensor

from rankd.errors import RankdError, suggest
from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.hashed import HashedPairs
from rankd_training.models.network import DeepConfig, OverFields


class WideDeep(OverFields):
    """The logit is `linear + Σ w[hash(id_i, id_j)] + MLP(e)`, where the sum is over the configured crosses."""

    class Config(DeepConfig):
        crosses: tuple[tuple[str, str], ...] = ()
        """The pairs of fields that the wide part crosses, such as `[["user_id", "section"]]`. Each pair of their values
        gets a hashed weight.
        """
        buckets: PositiveInt = 2**20
        """The number of weights that the crossed values are hashed into."""

        def needs_keys(self) -> bool:
            return bool(self.crosses)

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        crosses = [_field_numbers(cross, sizes.names) for cross in config.crosses]
        self.crosses = HashedPairs(sizes, config.buckets, crosses) if crosses else None
        self.deep = self.tower(config)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        logits: Tensor = self.deep(fields, [user], [item])
        return logits if self.crosses is None else logits + self.crosses(fields)


def _field_numbers(cross: tuple[str, str], names: tuple[str, ...]) -> tuple[int, int]:
    """Find a cross's two fields among `names`, which list the user side first.

    A name that both sides have means the user's field if it is first in its cross, and the item's if it is second.
    """
    for name in cross:
        if name not in names:
            raise RankdError(f'crosses has "{name}", which is not an embedded field; {suggest(name, list(names))}')
    last_with_name = {name: k for k, name in enumerate(names)}
    return names.index(cross[0]), last_with_name[cross[1]]
