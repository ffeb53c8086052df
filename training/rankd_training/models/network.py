"""What every model has in common."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.history import HistoryField, Pooling
from rankd_training.layers.linear import LinearTerm
from rankd_training.layers.tower import Tower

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
    keep_negatives: Annotated[float, Field(gt=0, le=1)] = 1
    score: str | None = None
    res_embedding: tuple[str, ...] = ()
    embedding_mb: PositiveFloat | None = None
    bfloat16: bool | None = None
    device: Literal["cpu", "cuda"] = "cpu"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    def needs_history(self) -> bool | None:
        """None if the model reads a history where there is one."""
        return False

    def session_gap(self) -> int:
        """The pause, in milliseconds, that ends a session of the history; 0 if the model reads no sessions."""
        return 0

    def extra(self, fields: int) -> int:
        """How many entries a table row has after its embedding, with at most this many fields."""
        return 0

    def depths(self, fields: int) -> list[int]:
        """For each of those entries, its place within an embedding, or -1. A narrow row ends at some depth."""
        return [-1] * self.extra(fields)

    def keyed(self) -> bool:
        """Whether a row ends in a key to hash."""
        return False

    def first_phase(self) -> dict[str, object] | None:
        """The settings of a model that is trained first, to start the embeddings."""
        return None


class FieldsConfig(NetworkConfig):
    """Of a model over fields, which can take the history as one more."""

    embedding_learning_rate: PositiveFloat = 1e-2
    history: Pooling | None = None
    attention: PositiveInt = 36

    def needs_history(self) -> bool | None:
        return None if self.history is None else self.history != "none"

    def extra(self, fields: int) -> int:
        return 1  # the linear weight


class ShallowConfig(FieldsConfig):
    """Of a model without an MLP. Nothing can scale its embeddings back up, so they bear less L2."""

    l2: NonNegativeFloat = 10


class DeepConfig(FieldsConfig):
    hidden: Widths = (400, 400, 400)
    dropout: Rate = 0.3


class DeepOnlyConfig(DeepConfig):
    """Of a model without a linear term."""

    def extra(self, fields: int) -> int:
        return 0


class FieldAwareConfig(FieldsConfig):
    """Of a model in which a value has an embedding for each partner field, and one for the pooled history."""

    dim: PositiveInt = 8

    def extra(self, fields: int) -> int:
        return 1 + (fields + 1) * self.dim

    def depths(self, fields: int) -> list[int]:
        return [-1, *list(range(self.dim)) * (fields + 1)]


class SequenceConfig(NetworkConfig):
    hidden: Widths = (200, 80)
    dropout: Rate = 0.1

    def needs_history(self) -> bool:
        return True


class Network(nn.Module):
    Config: ClassVar[type[NetworkConfig]] = NetworkConfig

    def __init__(self, sizes: Sizes, config: NetworkConfig) -> None:
        super().__init__()

    def forward(self, fields: Fields) -> Tensor:
        """Logits [B, N]."""
        raise NotImplementedError

    def prepare(self, rows: int, batches: Iterable[tuple[Fields, Tensor, Tensor]], regression: bool) -> None:
        """Before the first steps, fit what gradients cannot to batches of fields, main labels and weights."""


class OverFields(Network):
    """A linear term, and what `interact` makes of the fields. `users` and `items` count them, with the history."""

    def __init__(self, sizes: Sizes, config: FieldsConfig) -> None:
        super().__init__(sizes, config)
        self.sizes, self.with_history = sizes, HistoryField(sizes, config.history, config.attention)
        self.users, self.items, self.dim = self.with_history.user, self.with_history.item, sizes.dim
        self.linear: LinearTerm | None = LinearTerm(sizes) if config.extra(0) else None

    def tower(self, config: DeepConfig, shared: int = 0, own: int = 0) -> Tower:
        """One for the embeddings and this many further inputs of each side."""
        shared, own = self.users * self.dim + shared, self.items * self.dim + own
        return Tower(self.sizes, shared, own, config.hidden, config.dropout)

    def forward(self, fields: Fields) -> Tensor:
        logits = self.interact(fields, *self.with_history(fields))
        return logits if self.linear is None else logits + self.linear(fields)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        """[B, N], from the user side [B, 1, U, D] and the item side [B, N, I, D]."""
        raise NotImplementedError
