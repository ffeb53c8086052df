"""What every model has in common."""

from typing import Annotated, ClassVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes

Rate = Annotated[float, Field(ge=0, lt=1)]
Widths = Annotated[tuple[PositiveInt, ...], Field(min_length=1)]


class NetworkConfig(BaseModel):
    """The settings of `[models.NAME]` that every type has."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    type: str
    dim: PositiveInt = 16
    epochs: PositiveInt = 20
    batch_size: PositiveInt | None = None
    learning_rate: PositiveFloat = 1e-3
    embedding_learning_rate: PositiveFloat = 2e-2
    l2: NonNegativeFloat = 50
    min_count: PositiveInt = 1
    stale_after: PositiveInt = 720
    id_dropout: Rate | None = None
    history_dropout: Rate = 0.1
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    def needs_history(self) -> bool | None:
        """None if the model reads a history where there is one."""
        return False


class Network(nn.Module):
    Config: ClassVar[type[NetworkConfig]]
    extra: ClassVar[int] = 0  # entries of a table row after the embedding

    def __init__(self, sizes: Sizes, config: NetworkConfig) -> None:
        super().__init__()

    def forward(self, fields: Fields) -> Tensor:
        """Logits [B, N]."""
        raise NotImplementedError
