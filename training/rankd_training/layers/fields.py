"""This module turns the encoder's inputs into what a network reads: an embedding for each field, and dense inputs.

The encoder gives each value as a row number of the embedding table. The columns of a row are:

    | embedding (D) | a linear weight for each auxiliary head | the network's extra columns | key, if it needs one |

The extra columns hold such things as the value's linear weight and FFM's embeddings. The key is a whole number that
comes from the value's FeatureID. Unlike the row number, it stays the same when the vocabulary changes, so hashed
crosses and trees can rely on it.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from rankd.features.counters import FEATURES
from rankd.features.schema import PADDING_ROW, Field, Schema
from rankd.features.user_counters import ITEM_INPUT, USER_INPUT, input_widths
from rankd_training.layers.res_embedding import ResEmbedding
from rankd_training.layers.shapes import join


class History(NamedTuple):
    """A user's embedded history of one event type, with what attention needs of the candidates."""

    keys: Tensor  # [B, T, J, D]: the entries, newest first
    query: Tensor  # [B, N, J, D]: the same fields of each candidate
    mask: Tensor  # [B, T]: 0 for padding
    candidate_mask: Tensor | None  # the same as Fields.mask
    sessions: Tensor | None = None  # [B, T]: the number of each entry's session; the latest is 0


class Fields(NamedTuple):
    """Everything that a network reads about a batch of requests."""

    user: Tensor  # [B, 1, U, D]
    item: Tensor  # [B, N, I, D]
    user_dense: Tensor  # [B, 1, ·]: OOV counts and lengths of lists, dense numbers and the user's counters
    item_dense: Tensor  # [B, N, ·]: OOV counts, lengths of lists, dense numbers and the live counters
    user_extra: Tensor  # [B, 1, U, ·]: the extra columns of each field's table row, and its key
    item_extra: Tensor  # [B, N, I, ·]
    history: History | None
    mask: Tensor | None  # [B, N]: 0 for padding; only training needs it
    penalties: list[Tensor] | None  # in training, a network may append terms that are added to each row's loss
    other_histories: tuple[History, ...] = ()  # one for each event type after the first
    auxiliary_linear: Tensor | None = None  # [B, N, H − 1]: each auxiliary head's linear term


class Sizes(NamedTuple):
    """The sizes of the tensors in `Fields`, from which a network builds its layers."""

    dim: int  # D
    user: int  # U
    item: int  # I
    user_dense: int
    item_dense: int
    history_fields: int  # J, or 0 without a history
    history_length: int  # the largest T
    names: tuple[str, ...]  # the names of the user side's fields, and then of the item side's


class _VectorField(NamedTuple):
    """Says where a `vector` field is among its group's inputs."""

    dense_columns: slice
    position: int  # among the single-valued fields


class GroupEmbedding(nn.Module):
    """Embeds one group of the encoder's inputs: the user side, the item side or a history's entries.

    Single-valued fields come first, and then the lists (tags and text).
    """

    unknown_rows: Tensor  # the table row that stands for an unknown value of each single-valued field

    def __init__(self, group: str, fields: Sequence[Field], schema: Schema, width: int) -> None:
        """`group` is the prefix of the inputs' names, and `width` is that of a table row without its key."""
        super().__init__()
        self.group = group
        self.width = width
        self.first_known_row = schema.reserved_rows
        self.single = [field for field in fields if not field.dense and not field.multi_valued]
        self.lists = [field for field in fields if field.multi_valued]
        self.list_unknown_rows = [schema.unknown_row(field) for field in self.lists]
        unknown_rows = torch.tensor([schema.unknown_row(field) for field in self.single], dtype=torch.int32)
        self.register_buffer("unknown_rows", unknown_rows, persistent=False)
        self.count_width = len(self.single) + 2 * len(self.lists)

        # Vectors and dense numbers share the input `<group>.dense`, in the order of the fields.
        starts = dict(zip(fields, accumulate((field.dense_width for field in fields), initial=0), strict=False))
        vectors = [field for field in self.single if field.type == "vector"]
        self.vectors = [
            _VectorField(slice(starts[field], starts[field] + field.size), self.single.index(field))
            for field in vectors
        ]
        self.projections = nn.ModuleList(_projection(field.size, width) for field in vectors)
        self.number_columns = [starts[field] + k for field in fields if field.dense for k in range(field.dense_width)]

    @property
    def fields(self) -> list[Field]:
        """The embedded fields, in the order of their embeddings."""
        return self.single + self.lists

    def forward(self, table: Tensor, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return each field's table row [B, n, fields, ·] and the counts [B, n, count_width], for n = 1, N or T.

        The counts are each field's number of unknown values, and each list's length.
        """
        embedded, counts = [], []
        if self.single:
            rows = inputs[f"{self.group}.rows"]
            embedded.append(self._add_vectors(embedding(rows, table), table, inputs))
            counts.append((rows == self.unknown_rows).to(table.dtype))
        for k, unknown_row in enumerate(self.list_unknown_rows):
            rows = inputs[f"{self.group}.list{k}"]
            is_unknown = rows == unknown_row
            unknown_count = is_unknown.to(table.dtype).sum(2, keepdim=True)
            known_sum = _sum_pool(rows.masked_fill(is_unknown, PADDING_ROW), table)
            # However many values are unknown, the default row enters once, so that it cannot swamp the known ones.
            embedded.append((known_sum + unknown_count.clamp(max=1) * table[unknown_row]).unsqueeze(2))
            known_count = (rows >= self.first_known_row).to(table.dtype).sum(2, keepdim=True)
            counts += [unknown_count, unknown_count + known_count]
        return join(embedded, 2), join(counts, 2)

    def _add_vectors(self, embedded: Tensor, table: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """Add each `vector` field's linear projection to that field's row."""
        for vector, project in zip(self.vectors, self.projections, strict=True):
            projected = project(inputs[f"{self.group}.dense"][:, :, vector.dense_columns])
            key_columns = int(table.shape[1]) - self.width
            later_fields = len(self.single) - vector.position - 1
            embedded = embedded + pad(projected.unsqueeze(2), (0, key_columns, vector.position, later_fields))
        return embedded

    def dense_numbers(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """Return the fields with `dense = true` as a list of one tensor [B, n, ·], or an empty list without any."""
        return [inputs[f"{self.group}.dense"][:, :, self.number_columns]] if self.number_columns else []


class FieldEmbedding(nn.Module):
    """Makes the `Fields` of a batch.

    The embedding table is an argument and not a parameter: training passes just the rows that one batch uses, and
    serving passes the memory-mapped file.
    """

    def __init__(
        self, schema: Schema, dim: int, width: int, *, keyed: bool = False, res_embedding: Sequence[str] = ()
    ) -> None:
        """`width` counts the learned columns of a table row. If `keyed` is set, the key follows them.

        `res_embedding` names the fields that give the item id's embedding a centre.
        """
        super().__init__()
        self.dim = dim
        self.width = width
        self.keyed = keyed
        self.auxiliary_heads = len(schema.heads) - 1
        self.user = GroupEmbedding("user", schema.per_request, schema, width)
        self.item = GroupEmbedding("item", schema.per_candidate, schema, width)
        self.histories = [GroupEmbedding(group, schema.per_history_entry, schema, width) for group in schema.sequences]
        self.owned = nn.ModuleList(self.histories)  # This registers them; the plain list keeps their type.
        history_fields = self.histories[0].fields if self.histories else []
        self.query_fields = [self.item.fields.index(field) for field in history_fields]
        self.centres = ResEmbedding(schema.item_id, res_embedding, dim) if res_embedding else None
        # Each field has a default row for an unknown (OOV) value, and one for a missing value. The second is learned as
        # an offset from the first, which is the best guess until a missing value has been seen.
        self.unknown = nn.Parameter(torch.randn(len(schema.fields), width) * 0.01)
        self.missing = nn.Parameter(torch.zeros(len(schema.fields), width))
        # A schema with no user side gets one constant field, so that no model needs a special case.
        self.everyone = None if self.user.fields else nn.Parameter(torch.randn(1, 1, 1, width) * 0.1)
        self.sizes = self._sizes(schema)

    def _sizes(self, schema: Schema) -> Sizes:
        user_names = [field.name for field in self.user.fields] or [""]
        item_names = [field.name for field in self.item.fields]
        history_counts = sum(history.count_width + 1 for history in self.histories)  # the 1 is its length
        activity, affinity = input_widths(schema)
        return Sizes(
            dim=self.dim,
            user=len(user_names),
            item=len(item_names),
            user_dense=max(1, self.user.count_width) + len(self.user.number_columns) + history_counts + activity,
            item_dense=self.item.count_width + len(self.item.number_columns) + schema.counters * FEATURES + affinity,
            history_fields=len(self.query_fields),
            history_length=schema.history_length,
            names=(*user_names, *item_names),
        )

    def reserved_rows(self) -> Tensor:
        """Return the table's first rows: the padding row, and then each field's unknown and missing rows.

        They are parameters of the network, so they keep learning while the table is frozen.
        """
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
        """Look the encoder's `inputs` up in `table`. `mask` and `penalties` are handed on to the network."""
        item_rows, item_counts = self.item(table, inputs)
        if self.everyone is None:
            user_rows, user_counts = self.user(table, inputs)
        else:
            user_counts = item_counts[:, :1, :1] * 0  # These zeros give the constant field its axis B.
            user_rows = pad(self.everyone, (0, int(self.keyed))) + user_counts.unsqueeze(3)

        auxiliary = slice(self.dim, self.dim + self.auxiliary_heads)
        auxiliary_linear = None
        if self.auxiliary_heads:
            auxiliary_linear = user_rows[:, :, :, auxiliary].sum(2) + item_rows[:, :, :, auxiliary].sum(2)
        user_extra, item_extra = user_rows[:, :, :, auxiliary.stop :], item_rows[:, :, :, auxiliary.stop :]
        user, item = self._embeddings(user_rows), self._item_embeddings(item_rows, self.item)

        histories = []
        for entries in self.histories:
            entry_rows, entry_counts = entries(table, inputs)
            present = inputs[f"{entries.group}.mask"]
            total_counts = present.unsqueeze(1) @ entry_counts
            length = present.unsqueeze(1).sum(2, keepdim=True)
            user_counts = torch.cat([user_counts, total_counts, length], 2)
            keys, query = self._item_embeddings(entry_rows, entries), item[:, :, self.query_fields]
            histories.append(History(keys, query, present, mask, inputs.get(f"{entries.group}.sessions")))

        activity = [inputs[USER_INPUT]] if USER_INPUT in inputs else []
        counters = [inputs[name] for name in ("item.counters", ITEM_INPUT) if name in inputs]
        return Fields(
            user=user,
            item=item,
            user_dense=join([_scale_counts(user_counts), *self.user.dense_numbers(inputs), *activity], 2),
            item_dense=join([_scale_counts(item_counts), *self.item.dense_numbers(inputs), *counters], 2),
            user_extra=user_extra,
            item_extra=item_extra,
            history=histories[0] if histories else None,
            mask=mask,
            penalties=penalties,
            other_histories=tuple(histories[1:]),
            auxiliary_linear=auxiliary_linear,
        )

    def _embeddings(self, rows: Tensor) -> Tensor:
        """Return the first D columns of table rows [B, n, fields, ·]."""
        return rows[:, :, :, : self.dim] if self.width + self.keyed > self.dim else rows

    def _item_embeddings(self, rows: Tensor, group: GroupEmbedding) -> Tensor:
        """Return the embeddings of candidates or history entries, with Res-embedding's centres if those are on."""
        embeddings = self._embeddings(rows)
        return embeddings if self.centres is None else self.centres.add_centres(embeddings, group.fields)


def _sum_pool(rows: Tensor, table: Tensor) -> Tensor:
    """Sum the table rows of each list in `rows` [B, n, values]. Most values are padding, which training skips."""
    if not table.requires_grad:
        return embedding(rows, table).sum(2)
    real = rows != PADDING_ROW
    list_of_each_value = real.flatten(0, 1).nonzero()[:, 0]
    sums = table.new_zeros(rows.shape[0] * rows.shape[1], table.shape[1])
    return sums.index_add_(0, list_of_each_value, table.index_select(0, rows[real])).view(*rows.shape[:2], -1)


def _scale_counts(counts: Tensor) -> Tensor:
    # A zero input would give its weight no gradient, and the root keeps the counts of long histories small.
    return (counts + 1).sqrt()


def _projection(size: int, width: int) -> nn.Linear:
    layer = nn.Linear(size, width, bias=False)
    nn.init.normal_(layer.weight, std=0.1 / size**0.5)
    return layer
