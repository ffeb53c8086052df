"""This module has the base classes of the models, and of their settings.

The string after a setting is its entry in the config reference, which is generated from this code.
"""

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
    """The settings of `[models.NAME]` that every type of model has.

    Its methods tell the trainer what a model needs before that model is built: which inputs, and which table columns.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    type: str
    """The name of a built-in model, or `"module:Class"` for your own. A section without it trains `"fibinet"`."""
    without: tuple[str, ...] = ()
    """The features that this model does not read, so that `rankd compare` can show what they are worth. Besides the
    names of features, it takes `"history"`, `"user-counters"`, and `"counters"` for both the item's and the user's.
    """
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
    """The share of training requests whose history is cut short. Half of those lose all of it. As many again
    lose the user's own counters.
    """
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
        """Return True if the model needs a history, False if it reads none, and None if it reads one where it can."""
        return False

    def session_gap(self) -> int:
        """Return the pause, in milliseconds, that ends a session of the history, or 0 if the model has no sessions."""
        return 0

    def extra_columns(self, fields: int) -> int:
        """Count the columns that the network adds to a table row's embedding, for at most `fields` fields."""
        return 0

    def extra_depths(self, fields: int) -> list[int]:
        """Return the depth of each extra column: its index within an embedding, or -1 if it is not part of one.

        Under `embedding_mb`, a row keeps only the columns whose depth is less than that row's width.
        """
        return [-1] * self.extra_columns(fields)

    def needs_keys(self) -> bool:
        """Say whether a table row must end in its value's key, which hashed crosses and trees read."""
        return False

    def pretraining_settings(self) -> dict[str, object] | None:
        """Return the settings of a model that is trained first to initialise the embeddings, if there is one."""
        return None


class FieldsConfig(NetworkConfig):
    """The settings of a feature-interaction model, which can read the history as one more field."""

    embedding_learning_rate: PositiveFloat = 1e-2
    history: Pooling | None = None
    """How the user's history becomes one more field: by DIN's `"attention"`, as a `"sum"`, or not at all with `"none"`.
    If it is not set, a history is read where the data has one: `mlp` and `duet` sum it, and the others attend to it.
    """
    attention: PositiveInt = 36
    """The number of hidden units of the attention over the history, where the model attends to it."""

    def needs_history(self) -> bool | None:
        return None if self.history is None else self.history != "none"

    def extra_columns(self, fields: int) -> int:
        return 1  # the linear weight


class ShallowConfig(FieldsConfig):
    """The settings of a model without an MLP. Nothing can scale its embeddings back up, so its L2 is weaker."""

    l2: NonNegativeFloat = 10


class DeepConfig(FieldsConfig):
    """The settings of a feature-interaction model with an MLP."""

    hidden: Widths = (400, 400, 400)
    """The number of units in each of the MLP's hidden layers."""
    dropout: Rate = 0.3
    """The share of the MLP's hidden units that are dropped in each training step."""


class DeepOnlyConfig(DeepConfig):
    """The settings of a model with an MLP and no linear term."""

    def extra_columns(self, fields: int) -> int:
        return 0


class FieldAwareConfig(FieldsConfig):
    """The settings of a model in which a value has an embedding for each partner field and for the pooled history."""

    dim: PositiveInt = 8

    def extra_columns(self, fields: int) -> int:
        return 1 + (fields + 1) * self.dim

    def extra_depths(self, fields: int) -> list[int]:
        return [-1, *list(range(self.dim)) * (fields + 1)]


class SequenceConfig(NetworkConfig):
    """The settings of a sequence model, which needs a history and ends in an MLP."""

    hidden: Widths = (200, 80)
    """The number of units in each of the MLP's hidden layers."""
    dropout: Rate = 0.1
    """The share of the MLP's hidden units that are dropped in each training step."""

    def needs_history(self) -> bool:
        return True


class Network(nn.Module):
    """The base class of every model. A network turns embedded fields into the main head's logits.

    It holds no embedding table, loss or optimiser. `Scorer` and the trainer supply those.
    """

    Config: ClassVar[type[NetworkConfig]] = NetworkConfig

    def __init__(self, sizes: Sizes, config: NetworkConfig) -> None:
        super().__init__()

    def forward(self, fields: Fields) -> Tensor:
        """Return logits [B, N]."""
        raise NotImplementedError

    def prepare(self, rows: int, batches: Iterable[tuple[Fields, Tensor, Tensor]], regression: bool) -> None:
        """Fit what gradient descent cannot, such as trees, before the first training step.

        Each batch is the fields, the main labels [B, N] and the rows' weights [B, N]. They hold `rows` rows in all.
        """


class OverFields(Network):
    """The base class of the feature-interaction models. The logit is a linear term plus the result of `interact`.

    The pooled history is one of the fields. `users` and `items` are the numbers of fields U and I, including it.
    """

    def __init__(self, sizes: Sizes, config: FieldsConfig) -> None:
        super().__init__(sizes, config)
        self.sizes = sizes
        self.dim = sizes.dim
        self.with_history = HistoryField(sizes, config.history, config.attention)
        self.users = self.with_history.user_fields
        self.items = self.with_history.item_fields
        has_linear_weights = config.extra_columns(fields=0) > 0
        self.linear: LinearTerm | None = LinearTerm(sizes) if has_linear_weights else None

    def tower(self, config: DeepConfig, more_user: int = 0, more_item: int = 0) -> Tower:
        """Make an MLP over the embeddings, the dense inputs, and this many more inputs of each side."""
        user_width = self.users * self.dim + more_user
        item_width = self.items * self.dim + more_item
        return Tower(self.sizes, user_width, item_width, config.hidden, config.dropout)

    def forward(self, fields: Fields) -> Tensor:
        user, item = self.with_history(fields)
        logits = self.interact(fields, user, item)
        return logits if self.linear is None else logits + self.linear(fields)

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        """Return logits [B, N], from the user side [B, 1, U, D] and the item side [B, N, I, D]."""
        raise NotImplementedError
