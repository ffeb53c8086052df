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
    """The name of a built-in model, or `"module:Class"` for your own. A section without it trains `"fibinet"`."""
    dim: PositiveInt = 16
    """The width of each embedding, in numbers."""
    epochs: PositiveInt = 20
    """The most passes over the training rows. Training stops sooner, three epochs after the best validation result."""
    batch_size: PositiveInt | None = None
    """The number of rows in a training batch. If it is not set, a batch is 1/200 of the rows: from 32 to 4,096 in a
    full fit, and from 128 (fewer in a very small period) to 1,024 in the hourly loop.
    """
    learning_rate: PositiveFloat = 1e-3
    """Adam's learning rate for the network's weights."""
    embedding_learning_rate: PositiveFloat = 2e-2
    """Adam's learning rate for the embedding table, the rows of unknown and missing values, and the position bias."""
    l2: NonNegativeFloat = 50
    """The strength of mini-batch-aware L2 regularisation on the embedding table. Each distinct id of a batch adds `l2 ·
    w / n` to its gradient, where `n` is its frequency, so rare ids are pulled hardest.
    """
    min_count: PositiveInt = 1
    """The number of times that a value must occur to get an embedding. Rarer values are treated as unknown (OOV)."""
    stale_after: PositiveInt = 720
    """The number of trained periods after which an id that has not been seen is evicted from the vocabulary."""
    id_dropout: Rate | None = None
    """The share of ids that training hides as unknown, so that the model learns to handle a cold start. If it is not
    set, each field uses the rate at which validation rows meet unknown values, kept within 2% to 10%.
    """
    history_dropout: Rate = 0.1
    """The share of training requests whose history is cut short. Half of those lose all of it."""
    keep_negatives: Annotated[float, Field(gt=0, le=1)] = 1
    """The share of rows without a click that each pass keeps (negative down-sampling). The loss corrects for it, so
    scores remain probabilities.
    """
    score: str | None = None
    """A formula over the labels that gives the ranking score, such as `"click * 0.1 + purchase"`. If it is not set,
    items are ranked by the main label.
    """
    res_embedding: tuple[str, ...] = ()
    """The item fields for Res-embedding: the item id's embedding becomes a centre that comes from these fields' values,
    plus a residual of its own. A new item therefore starts near similar ones.
    """
    embedding_mb: PositiveFloat | None = None
    """The most megabytes that the bundle's embedding table may take. Rarer values get narrower embeddings until it
    fits.
    """
    bfloat16: bool | None = None
    """Whether training computes the heavy layers in bfloat16; the weights stay float32. If it is not set, bfloat16 is
    used where the hardware supports it and the layers are wide enough to gain.
    """
    device: Literal["cpu", "cuda"] = "cpu"
    """Where the network's training passes run. The embedding table stays in main memory either way."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The random seed. With the same seed, a run repeats on the same machine with the same number of threads."""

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
    """How the user's history becomes one more field: by DIN's `"attention"`, as a `"sum"`, or not at all with `"none"`.
    If it is not set, a history is read where the data has one: `mlp` and `duet` sum it, and the others attend to it.
    """
    attention: PositiveInt = 36
    """The number of hidden units of the attention over the history, where the model attends to it."""

    def needs_history(self) -> bool | None:
        return None if self.history is None else self.history != "none"

    def extra(self, fields: int) -> int:
        return 1  # the linear weight


class ShallowConfig(FieldsConfig):
    """Of a model without an MLP. Nothing can scale its embeddings back up, so they bear less L2."""

    l2: NonNegativeFloat = 10


class DeepConfig(FieldsConfig):
    hidden: Widths = (400, 400, 400)
    """The number of units in each of the MLP's hidden layers."""
    dropout: Rate = 0.3
    """The share of the MLP's hidden units that are dropped in each training step."""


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
    """The number of units in each of the MLP's hidden layers."""
    dropout: Rate = 0.1
    """The share of the MLP's hidden units that are dropped in each training step."""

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
