"""From the encoder's rows to what a network reads: an embedding for each field, and the dense inputs."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from rankd.features.counters import FEATURES
from rankd.features.schema import PADDING_ROW, Field, Schema
from rankd_training.layers.centres import Centres
from rankd_training.layers.shapes import join


class History(NamedTuple):
    keys: Tensor  # [B, T, H, D], newest first
    query: Tensor  # [B, N, H, D], the same fields of each candidate
    mask: Tensor  # [B, T], 0 for padding
    candidates: Tensor | None  # as Fields.mask
    sessions: Tensor | None = None  # [B, T]: each entry's, the latest being 0


class Fields(NamedTuple):
    user: Tensor  # [B, 1, U, D]
    item: Tensor  # [B, N, I, D]
    user_dense: Tensor  # [B, 1, ·]: OOV counts, value counts and dense numbers, the history's too
    item_dense: Tensor  # [B, N, ·]: the same, and the counters
    user_extra: Tensor  # [B, 1, U, ·]: what a table row holds after its embedding, such as a linear weight
    item_extra: Tensor  # [B, N, I, ·]
    history: History | None
    mask: Tensor | None  # [B, N], 0 for padding; only training needs it
    penalties: list[Tensor] | None  # in training, a network may add terms for each row's loss
    sequences: tuple[History, ...] = ()  # those of the further event types
    further: Tensor | None = None  # [B, N, ·]: for each further head, the sum of the values' own weights


class Sizes(NamedTuple):
    dim: int
    user: int
    item: int
    user_dense: int
    item_dense: int
    history_fields: int
    history_length: int
    names: tuple[str, ...]  # of the user side's fields and then the item side's


class GroupEmbedding(nn.Module):
    """Embeds the fields of one group of the encoder's inputs: single-valued ones first, then tags and text."""

    unknown_rows: Tensor

    def __init__(self, group: str, fields: Sequence[Field], schema: Schema, width: int) -> None:
        super().__init__()
        self.group, self.reserved, self.width = group, schema.reserved_rows, width
        self.single = [field for field in fields if not field.dense and not field.multi_valued]
        self.lists = [field for field in fields if field.multi_valued]
        self.list_unknown = [schema.unknown_row(field) for field in self.lists]
        unknown = torch.tensor([schema.unknown_row(field) for field in self.single], dtype=torch.int32)
        self.register_buffer("unknown_rows", unknown, persistent=False)
        starts = dict(zip(fields, accumulate((field.dense_width for field in fields), initial=0), strict=False))
        vectors = [field for field in self.single if field.type == "vector"]
        self.vectors = [(starts[field], field.size, self.single.index(field)) for field in vectors]
        self.projections = nn.ModuleList(_projection(field.size, width) for field in vectors)
        self.numbers = [starts[field] + k for field in fields if field.dense for k in range(field.dense_width)]
        self.counts = len(self.single) + 2 * len(self.lists)

    @property
    def fields(self) -> list[Field]:
        return self.single + self.lists

    def forward(self, table: Tensor, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Embeddings [B, n, fields, width], and each field's count of unknown values and each list's length."""
        embedded, counts = [], []
        if self.single:
            rows = inputs[f"{self.group}.rows"]
            single = embedding(rows, table)
            for (start, size, k), project in zip(self.vectors, self.projections, strict=True):
                vector = project(inputs[f"{self.group}.dense"][:, :, start : start + size])
                single = single + pad(
                    vector.unsqueeze(2), (0, int(table.shape[1]) - self.width, k, len(self.single) - k - 1)
                )
            embedded.append(single)
            counts.append((rows == self.unknown_rows).to(table.dtype))
        for k, unknown_row in enumerate(self.list_unknown):
            rows = inputs[f"{self.group}.list{k}"]
            is_unknown = rows == unknown_row
            unknown = is_unknown.to(table.dtype).sum(2, keepdim=True)
            known = _summed(rows.masked_fill(is_unknown, PADDING_ROW), table)
            # However many values are unknown, the default row enters once, so that it cannot swamp the known ones.
            embedded.append((known + unknown.clamp(max=1) * table[unknown_row]).unsqueeze(2))
            counts += [unknown, unknown + (rows >= self.reserved).to(table.dtype).sum(2, keepdim=True)]
        return join(embedded, 2), join(counts, 2)

    def dense_numbers(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        return [inputs[f"{self.group}.dense"][:, :, self.numbers]] if self.numbers else []


class FieldEmbedding(nn.Module):
    """The table is an argument: training passes the rows of one batch, and serving the mapped file."""

    def __init__(
        self, schema: Schema, dim: int, width: int, *, keyed: bool = False, centres: Sequence[str] = ()
    ) -> None:
        """A row holds an embedding, a weight for each further head, and the network's extras.

        If `keyed`, one more entry follows: a whole number from its FeatureID. `centres` are Res-embedding's fields.
        """
        super().__init__()
        self.dim, self.width, self.keyed, self.further = dim, width, keyed, len(schema.heads) - 1
        self.user = GroupEmbedding("user", schema.per_request, schema, width)
        self.item = GroupEmbedding("item", schema.per_candidate, schema, width)
        self.histories = [GroupEmbedding(group, schema.per_history_entry, schema, width) for group in schema.sequences]
        self.owned = nn.ModuleList(self.histories)
        self.query = [self.item.fields.index(field) for history in self.histories[:1] for field in history.fields]
        self.centres = Centres(schema.item_id, centres, dim) if centres else None
        self.unknown = nn.Parameter(torch.randn(len(schema.fields), width) * 0.01)
        # Missing is learned as an offset from unknown, which is the best guess until it has been seen.
        self.missing = nn.Parameter(torch.zeros(len(schema.fields), width))
        self.everyone = None if self.user.fields else nn.Parameter(torch.randn(1, 1, 1, width) * 0.1)
        history = sum(history.counts + 1 for history in self.histories)
        self.sizes = Sizes(
            dim=dim,
            user=max(1, len(self.user.fields)),
            item=len(self.item.fields),
            user_dense=max(1, self.user.counts) + len(self.user.numbers) + history,
            item_dense=self.item.counts + len(self.item.numbers) + schema.counters * FEATURES,
            history_fields=len(self.query),
            history_length=schema.history_length,
            names=(*([f.name for f in self.user.fields] or [""]), *(f.name for f in self.item.fields)),
        )

    def reserved_rows(self) -> Tensor:
        """The first rows of the table. They belong to the network, so they learn while the table is frozen."""
        defaults = torch.stack([self.unknown, self.unknown + self.missing], 1).flatten(0, 1)
        rows = pad(defaults, (0, 0, 1, 0))
        return torch.cat([rows, torch.arange(len(rows)).unsqueeze(1)], 1) if self.keyed else rows

    def forward(
        self,
        table: Tensor,
        inputs: Mapping[str, Tensor],
        mask: Tensor | None = None,
        penalties: list[Tensor] | None = None,
    ) -> Fields:
        item, item_counts = self.item(table, inputs)
        if self.everyone is None:
            user, user_counts = self.user(table, inputs)
        else:  # a schema with no user side gets one constant field, so that no model needs a special case
            user_counts = item_counts[:, :1, :1] * 0
            user = pad(self.everyone, (0, int(self.keyed))) + user_counts.unsqueeze(3)
        own = slice(self.dim, self.dim + self.further)
        further = user[:, :, :, own].sum(2) + item[:, :, :, own].sum(2) if self.further else None
        user_extra, item_extra = user[:, :, :, own.stop :], item[:, :, :, own.stop :]
        user, item, histories = self._embeddings(user), self._embeddings(item, self.item), []
        for entries in self.histories:
            keys, counts = entries(table, inputs)
            present, sessions = inputs[f"{entries.group}.mask"], inputs.get(f"{entries.group}.sessions")
            totals = [present.unsqueeze(1) @ counts, present.unsqueeze(1).sum(2, keepdim=True)]
            user_counts = torch.cat([user_counts, *totals], 2)
            histories.append(History(self._embeddings(keys, entries), item[:, :, self.query], present, mask, sessions))
        user_dense = join([_scaled(user_counts), *self.user.dense_numbers(inputs)], 2)
        counters = [inputs["item.counters"]] if "item.counters" in inputs else []
        item_dense = join([_scaled(item_counts), *self.item.dense_numbers(inputs), *counters], 2)
        first, others = next(iter(histories), None), tuple(histories[1:])
        return Fields(
            user, item, user_dense, item_dense, user_extra, item_extra, first, mask, penalties, others, further
        )

    def _embeddings(self, rows: Tensor, items: GroupEmbedding | None = None) -> Tensor:
        found = rows[:, :, :, : self.dim] if self.width + self.keyed > self.dim else rows
        return self.centres.added(found, items.fields) if self.centres and items else found


def _summed(rows: Tensor, table: Tensor) -> Tensor:
    """The sum of each list's rows. Most are padding, which training skips."""
    if not table.requires_grad:
        return embedding(rows, table).sum(2)
    real = rows != PADDING_ROW
    owners = real.flatten(0, 1).nonzero()[:, 0]
    sums = table.new_zeros(rows.shape[0] * rows.shape[1], table.shape[1])
    return sums.index_add_(0, owners, table.index_select(0, rows[real])).view(*rows.shape[:2], -1)


def _scaled(counts: Tensor) -> Tensor:
    return (counts + 1).sqrt()  # a zero input would give its weight no gradient; the root tames long histories


def _projection(size: int, width: int) -> nn.Linear:
    layer = nn.Linear(size, width, bias=False)
    nn.init.normal_(layer.weight, std=0.1 / size**0.5)
    return layer
