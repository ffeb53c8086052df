"""These tests compare each layer with its equation, written out plainly with the user tiled for every candidate."""

from itertools import combinations

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from rankd.features.schema import Field, Schema
from rankd_training.layers.attention import TargetAttention
from rankd_training.layers.fields import FieldEmbedding, Fields, History, Sizes
from rankd_training.layers.normalisation import BatchNorm, Dice
from rankd_training.layers.senet import Senet
from rankd_training.layers.terms import FOLD_FROM
from rankd_training.models.dien import DIEN
from rankd_training.models.din import DIN
from rankd_training.models.dsin import DSIN
from rankd_training.models.fibinet import FiBiNET

B, D, T = 2, 4, 5
CANDIDATES = [1, 3, FOLD_FROM + 1]  # with and without folding


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def randomised(module):
    """Randomise the module, so that no parameter or statistic is left at its neutral start."""
    for name, tensor in module.state_dict().items():
        tensor.uniform_(0.5, 2) if name.endswith("variance") else tensor.normal_(0.1, 0.4)
    return module.eval()


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def random_fields(users, items, n, history=0):
    mask = torch.tensor([[1.0, 1, 1, 0, 0], [0, 0, 0, 0, 0]])
    item = torch.randn(B, n, items, D)
    past = History(torch.randn(B, T, history, D), item[:, :, :history], mask, None) if history else None
    dense, extra = (
        (torch.randn(B, 1, 3), torch.randn(B, n, 2)),
        (torch.randn(B, 1, users, 1), torch.randn(B, n, items, 1)),
    )
    return Sizes(D, users, items, 3, 2, history, T, ()), Fields(
        torch.randn(B, 1, users, D), item, *dense, *extra, past, None, None
    )


def normalised(norm, x):
    return (x - norm.mean) / (norm.variance + 1e-5).sqrt() * norm.weight + norm.bias


def dice(layer, s):
    p = torch.sigmoid(normalised(layer.norm, s))
    return p * s + (1 - p) * layer.alpha.flatten() * s


def gates(senet, e):
    z = e.max(1).values if senet.squeeze == "max" else e.mean(1)
    return torch.relu(torch.relu(z @ torch.cat([senet.user, senet.item])) @ senet.out)


def attended(layer, history, b, n):
    q, total = history.query[b, n].flatten(), 0
    for k, real in zip(history.keys[b].flatten(1), history.mask[b], strict=True):
        s = torch.cat([q, k, q - k, q * k]) @ layer.first.flatten(0, 1) + layer.first_bias
        total = total + real * (layer.out[0] @ dice(layer.dice, s) + layer.out_bias) * k
    return total


def each_candidate(n, calculate):
    return torch.stack([torch.stack([calculate(b, k) for k in range(n)]) for b in range(B)])


@pytest.mark.parametrize("squeeze", ["max", "mean"])
def test_senet(squeeze):
    senet, (_, fields) = randomised(Senet(3, 2, 8, squeeze)), random_fields(3, 2, 3)
    expected = each_candidate(3, lambda b, n: gates(senet, torch.cat([fields.user[b, 0], fields.item[b, n]])))
    assert expected.any()
    close(senet(fields.user, fields.item).values, expected)


@pytest.mark.parametrize("n", CANDIDATES)
def test_attention(n):
    layer, (_, fields) = randomised(TargetAttention(2 * D, 6)), random_fields(1, 3, n, history=2)
    close(layer(fields.history), each_candidate(n, lambda b, k: attended(layer, fields.history, b, k)))


@pytest.mark.parametrize("n", CANDIDATES)
@pytest.mark.parametrize("kind", ["all", "each", "interaction"])
@pytest.mark.parametrize(
    ("users", "items", "history"), [(3, 4, "none"), (1, 1, "none"), (2, 2, "attention"), (1, 2, "sum")]
)
def test_fibinet(n, kind, users, items, history):
    sizes, fields = random_fields(users, items, n, history=2 * (history != "none"))
    net = randomised(
        FiBiNET(sizes, FiBiNET.Config(type="fibinet", dim=D, hidden=(6, 5), bilinear=kind, history=history))
    )
    users, items = users + (history == "sum"), items + (history == "attention")
    pairs = list(combinations(range(users + items), 2))

    def bilinear(e):
        matrices = [{"all": 0, "each": i, "interaction": k}[kind] for k, (i, _) in enumerate(pairs)]
        return torch.cat([(e[i] @ net.bilinear.weight[m]) * e[j] for (i, j), m in zip(pairs, matrices, strict=True)])

    def matrix(layer):
        user, cross, item = iter(layer.user), iter(layer.cross.reshape(-1, D, 6)), iter(layer.item.reshape(-1, D, 6))
        return torch.cat([next(user if j < users else cross if i < users else item) for i, j in pairs])

    def logit(b, k):
        e = [*fields.user[b, 0] + 0.3, *fields.item[b, k] + 0.3]
        if history == "attention":
            e.append(attended(net.with_history.attention, fields.history, b, k).view(2, D).sum(0) / T**0.5)
        if history == "sum":
            e.insert(users - 1, fields.history.keys[b, fields.history.mask[b] > 0].sum((0, 1)) / T**0.5)
        e = torch.stack(e)
        dense = torch.cat([fields.user_dense[b, 0], fields.item_dense[b, k]])
        x = torch.cat([bilinear(e), bilinear(gates(net.senet, e)[:, None] * e), dense])
        x = x @ torch.cat([matrix(net.plain), matrix(net.gated), net.dense.user, net.dense.item])
        for layer, weight in zip(net.mlp.layers, net.mlp.weights, strict=True):
            x = torch.relu(normalised(layer.norm, x)) @ weight
        linear = (
            fields.user_extra[b].sum()
            + fields.item_extra[b, k].sum()
            + dense @ torch.cat([net.linear.user, net.linear.item])
        )
        return linear + (x + net.mlp.bias)[0]

    close(net(fields), each_candidate(n, logit))


@pytest.mark.parametrize(("network", "parts"), [(DIEN, ["extract"]), (DSIN, ["interests", "onward", "backward"])])
def test_what_no_candidate_changes_is_computed_once_a_request(network, parts):
    def work(n):
        sizes, fields = random_fields(2, 3, n, history=2)
        fields = fields._replace(history=fields.history._replace(sessions=torch.zeros(B, T)))
        with FlopCounterMode(display=False) as counter:
            network(sizes, network.Config(type="", dim=D)).eval()(fields)
        return [sum(counter.get_flop_counts()[f"{network.__name__}.{part}"].values()) for part in [*parts, "deep"]]

    (*once, few), (*again, many) = work(2), work(50)
    assert once == again and min(once) > 0 and many > 10 * few


@pytest.mark.parametrize("n", CANDIDATES)
def test_din(n):
    sizes, fields = random_fields(2, 3, n, history=2)
    net = randomised(DIN(sizes, DIN.Config(type="din", dim=D, hidden=(6, 5))))

    def logit(b, k):
        user = [fields.user[b, 0].flatten(), fields.user_dense[b, 0]]
        item = [fields.item[b, k].flatten(), attended(net.attention, fields.history, b, k), fields.item_dense[b, k]]
        x = torch.cat(user + item) @ torch.cat([net.deep.first.user, net.deep.first.item])
        for layer, weight in zip(net.deep.mlp.layers, net.deep.mlp.weights, strict=True):
            x = dice(layer.dice, x + layer.bias) @ weight
        return (x + net.deep.mlp.bias)[0]

    close(net(fields), each_candidate(n, logit))


def test_batch_norm_with_padding_equals_torchs_on_the_real_rows():
    x, mask = torch.randn(4, 6, 3) * 3 + 2, torch.rand(4, 6) < 0.6
    ours, theirs = BatchNorm(3), torch.nn.BatchNorm1d(3)
    close(ours(x.masked_fill(~mask[..., None], 1e3), mask.float())[mask], theirs(x[mask]))
    close((ours.mean, ours.variance), (theirs.running_mean, theirs.running_var))


def test_dice_learns_its_statistics_and_uses_them_at_inference():
    layer, s = Dice(2), torch.randn(500, 2) * 3 + 5
    for _ in range(100):
        layer(s)
    close(layer.norm.mean, s.mean(0))
    close(layer.eval()(s[:1]), dice(layer, s[:1]))


def test_padding_changes_no_output_and_no_statistic_in_training():
    sizes, fields = random_fields(2, 3, 4, history=2)
    mask = torch.tensor([[1.0, 1, 0, 0], [1, 1, 1, 0]])

    def run(filler):
        torch.manual_seed(1)
        net = DIN(sizes, DIN.Config(type="din", dim=D, dropout=0))
        item = fields.item.masked_fill(mask[..., None, None] == 0, filler)
        keys = fields.history.keys.masked_fill(fields.history.mask[..., None, None] == 0, filler)
        logits = net(
            fields._replace(item=item, mask=mask, history=History(keys, item[:, :, :2], fields.history.mask, mask))
        )
        return logits[mask > 0], dict(net.named_buffers())

    close(run(0), run(9))


def test_a_list_sums_its_known_values_and_counts_unknown_ones_apart():
    schema = Schema(
        fields=(Field(name="id", side="item", type="category"), Field(name="tags", side="item", type="tags"))
    )
    layer = randomised(FieldEmbedding(schema, D, D))
    table = torch.cat([layer.reserved_rows(), torch.randn(2, D)])
    rows, tags = torch.tensor([[[5], [1], [2]]]), torch.tensor([[[5, 6, 0], [3, 5, 3], [4, 0, 0]]])
    fields = layer(table, {"item.rows": rows.int(), "item.list0": tags.int()})
    default, missing = layer.unknown, layer.unknown + layer.missing
    close(fields.item[0, :, 0], torch.stack([table[5], default[0], missing[0]]))
    close(fields.item[0, :, 1], torch.stack([table[5] + table[6], table[5] + default[1], missing[1]]))
    # unknown ids, unknown tags and all tags, each plus one
    close(fields.item_dense[0] ** 2, torch.tensor([[1.0, 1, 3], [2, 3, 4], [1, 1, 1]]))
