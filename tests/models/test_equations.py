"""These tests compare each model's own layer with loops over its paper's equation, one user and item at a time."""

from itertools import combinations, permutations, product

import numpy as np
import pytest
import torch

from rankd_training.boosting import LightGbmDataset, boosted_scores, boosted_trees
from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.hashed import HashedPairs
from rankd_training.layers.pairs import FieldPairs, bi_interaction, tiled
from rankd_training.layers.recurrent import LSTM, AttentionalGRU
from rankd_training.layers.trees import Forest
from rankd_training.models import NETWORKS
from rankd_training.models.dien import next_item_loss
from rankd_training.models.dsin import SessionInterests
from rankd_training.models.mind import CapsuleRouting

U, I, D = 3, 2, 4  # noqa: E741
F, SIZES = U + I, Sizes(D, U, I, 1, 1, 0, 0, ())
PAIRS = list(combinations(range(F), 2))


@pytest.fixture(autouse=True)
def sides():
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch.randn(2, 1, U, D), torch.randn(2, 3, I, D)


def network(kind, **settings):
    found = NETWORKS[kind](SIZES, NETWORKS[kind].Config(type=kind, dim=D, **settings)).eval()
    for parameter in found.parameters():
        parameter.normal_(0, 0.5)
    return found


def agree(found, sides, equation):
    """Assert that `found` equals `equation` for every row. The equation takes that row's fields [F, ·]."""
    user, item = sides
    expected = [[equation(torch.cat([user[b, 0], item[b, n]])) for n in range(3)] for b in range(2)]
    torch.testing.assert_close(found, torch.stack([torch.stack(row) for row in expected]), atol=1e-4, rtol=1e-4)


def test_duet(sides):
    model, dense = network("duet", hidden=(5,), summary=3), torch.ones(1)
    fields = Fields(*sides, torch.ones(2, 1, 1), torch.ones(2, 3, 1), None, None, None, None, None)

    def equation(e):
        summary = torch.relu(12 * torch.cat([e[:U].flatten(), dense]) @ model.summary)
        gated = torch.cat([e[U:].flatten(), dense]) * (1 + 6 * summary @ model.gate)
        norm, first = model.mlp.layers[0].norm, summary @ model.first.user + gated @ model.first.item
        return (
            torch.relu(first * norm.weight / (1 + 1e-5) ** 0.5 + norm.bias) @ model.mlp.weights[0] + model.mlp.bias
        )[0]

    agree(model(fields), sides, equation)


def in_order(pairs, sides, function):
    """Return the function's results [B, N, P, ·] in the order of the pairs, whichever block each pair is in."""
    parts = pairs.map(*sides, lambda block: (function(block), block.numbers))
    values, numbers = zip(*parts.per_request, *parts.per_candidate, strict=True)
    return torch.cat([x.expand(2, 3, *x.shape[2:]) for x in values], 2)[:, :, torch.cat(numbers).argsort()]


def test_fm_and_nfm(sides):
    agree(bi_interaction(*sides), sides, lambda e: sum(e[i] * e[j] for i, j in PAIRS))
    agree(network("fm").interact(None, *sides), sides, lambda e: sum(e[i] @ e[j] for i, j in PAIRS))


def test_ffm(sides):
    rows = [torch.randn(*side.shape[:3], 1 + F * D) for side in sides]
    fields = Fields(*sides, None, None, *rows, None, None, None)

    def equation(row):
        e = row[:, 1:].view(F, F, D)
        return sum(e[i, j] @ e[j, i] for i, j in PAIRS)

    agree(network("ffm").interact(fields, *sides), rows, equation)


def test_poly2_has_one_weight_for_each_pair_of_values():
    layer = HashedPairs(SIZES._replace(user=1, item=1), 2**20)
    layer.weight.copy_(torch.arange(2**20))
    keys = torch.arange(30.0)
    found = layer(
        Fields(None, None, None, None, keys.view(30, 1, 1, 1), keys.repeat(30, 1).view(30, 30, 1, 1), *[None] * 3)
    )
    assert len(found.unique()) >= 897


def test_afm(sides):
    afm = network("afm")

    def equation(e):
        z = torch.stack([e[i] * e[j] for i, j in PAIRS])
        attention = torch.stack([afm.h[:, 0] @ torch.relu(afm.weight.T @ pair + afm.bias) for pair in z]).softmax(0)
        return len(PAIRS) * afm.p[:, 0] @ (attention @ z)

    agree(afm.interact(None, *sides), sides, equation)


@pytest.mark.parametrize("version", [1, 2])
def test_dcn(sides, version):
    cross = network("dcn", version=version).cross

    def equation(e):
        x = x0 = e.flatten()
        for w, b in zip(cross.weight, cross.bias, strict=True):
            x = torch.outer(x0, x) @ w[:, 0] + b + x if version == 1 else x0 * (w.T @ x + b) + x
        return x

    agree(cross(*(side.flatten(2) for side in sides)), sides, equation)


def test_cin(sides):
    cin = network("xdeepfm", maps=(3, 2)).cin

    def equation(x0):
        x, pooled = x0, []
        for weight in cin.weights:
            w = weight.view(len(x), F, -1)
            maps = [
                sum(w[i, j, h] * x[i] * x0[j] for i, j in product(range(len(x)), range(F))) for h in range(w.shape[2])
            ]
            pooled.append((x := torch.stack(maps)).sum(1))
        return torch.cat(pooled)

    agree(cin(tiled(*sides)), sides, equation)


def test_autoint(sides):
    layer = network("autoint", head_width=3).first
    query, key, value, residual = layer.weight.split(6, 1)

    def equation(e):
        heads = [(e @ query[:, h] @ (e @ key[:, h]).T).softmax(1) @ e @ value[:, h] for h in (slice(3), slice(3, 6))]
        return torch.relu(torch.cat(heads, 1) + e @ residual)

    agree(layer(tiled(*sides)), sides, equation)


def test_tfnet(sides):
    net = network("tfnet")

    def pair(k, a, b):
        s, gate = (torch.stack([a @ t[:, m] @ b for m in range(4)]) for t in (net.tensor, net.slice_gate))
        return s * gate.softmax(0) * net.pair_gate[k].clamp(min=0)

    found = in_order(net.pairs, sides, net.gated_product)
    agree(found, sides, lambda e: torch.stack([pair(k, e[i], e[j]) for k, (i, j) in enumerate(PAIRS)]))


PRODUCTS = {
    "inner": lambda _, k, a, b: a @ b,
    "bilinear": lambda layer, k, a, b: (a @ layer.tensor[:, 0] @ b).view(1),
    "tensor": lambda layer, k, a, b: torch.einsum("d,dme,e->m", a, layer.tensor, b),
    "field_aware": lambda layer, k, a, b: (a @ layer.left[k]) @ (b @ layer.right[k]),
    "elementwise": lambda _, k, a, b: a * b,
    "elementwise_tensor": lambda layer, k, a, b: (a @ layer.left[k]) * (b @ layer.right[k]),
}
CHOICES = {"all": list(permutations(range(F), 2)), "triangle": PAIRS, "user_item": list(product(range(U), range(U, F)))}


@pytest.mark.parametrize("pairs", CHOICES)
@pytest.mark.parametrize("kind", PRODUCTS)
def test_cross(sides, pairs, kind):
    net = network("cross", pairs=pairs, product=kind)

    def equation(e):
        return torch.stack([PRODUCTS[kind](net.product, k, e[i], e[j]) for k, (i, j) in enumerate(CHOICES[pairs])])

    agree(in_order(net.pairs, sides, net.product), sides, equation)


def test_pairs_within_the_user_side_are_formed_once(sides):
    per_request, per_candidate = FieldPairs(U, I).map(*sides, lambda block: block.a * block.b)
    assert [x.shape[1:3] for x in per_request + per_candidate] == [(1, 3), (3, 6), (3, 1)]


def test_the_recurrence_is_torchs_gru_and_attention_scales_its_update():
    layer, cell, inputs = AttentionalGRU(D), torch.nn.GRUCell(D, D), torch.randn(2, 5, D)
    layer.bias.normal_()
    for ours, theirs in (
        (layer.on_input.T, cell.weight_ih),
        (layer.on_state.T, cell.weight_hh),
        (layer.bias, cell.bias_ih),
    ):
        update, reset, new = ours.split(D)
        theirs.copy_(torch.cat([reset, -update, new]))  # torch's gate keeps the state where the paper's replaces it
    cell.bias_hh.zero_()
    for scales in (torch.ones(2, 1, 5), torch.rand(2, 1, 5) * (torch.arange(5) != 2)):
        state = torch.zeros(2, D)
        for t in reversed(range(5)):
            state = torch.lerp(state, cell(inputs[:, t], state), scales[:, :, t])
        torch.testing.assert_close(layer(inputs, scales)[0][:, 0], state)


def test_the_auxiliary_loss_leaves_out_padding():
    keys, mask = torch.ones(2, 3, D), torch.tensor([[1.0, 1, 0], [1, 0, 0]])
    states, keys[mask == 0] = torch.randn(2, 3, D), 99
    logit = states[0, 1].sum()
    torch.testing.assert_close(next_item_loss(states, keys, mask), -(logit.sigmoid() * (-logit).sigmoid()).log())
    assert next_item_loss(states, keys, mask * 0) == 0


def test_routing():
    routing, keys = CapsuleRouting(D, 6, 2, 3), torch.randn(1, 5, D)
    routing.mapping.normal_()
    votes, logits = keys[0, :4] @ routing.mapping, routing.start[:, :4]
    for _ in range(3):
        sums = logits.softmax(0) @ votes
        interests = torch.stack([z @ z / (1 + z @ z) * z / z.norm() for z in sums])
        logits = logits + interests @ votes.T
    torch.testing.assert_close(routing(keys, torch.tensor([[1.0, 1, 1, 1, 0]]))[0], interests)


def test_the_lstm_is_torchs_on_the_entries_that_are_not_padding():
    layer, theirs, inputs = LSTM(D), torch.nn.LSTM(D, D), torch.randn(1, 5, D)
    for ours, parameter in zip(
        (layer.on_input.T, layer.on_state.T, layer.bias.normal_(), 0), theirs.parameters(), strict=True
    ):
        parameter[:] = ours
    mask = torch.tensor([[1.0, 1, 1, 0, 0]])
    torch.testing.assert_close(layer(inputs, mask, range(5))[0, :3], theirs(inputs[0, :3])[0])
    torch.testing.assert_close(layer(inputs, mask, range(5)[::-1])[0, :3], theirs(inputs[0, :3].flip(0))[0].flip(0))


def test_each_session_is_attended_to_by_itself():
    layer, keys = SessionInterests(D, 3, 6, 2), torch.randn(1, 6, D)
    for parameter in layer.parameters():
        parameter.normal_(0, 0.5)
    expected = []
    for k, entries in enumerate((keys[0, :2], keys[0, 2:5])):
        x = entries + layer.session[k] + layer.position[: len(entries), None] + layer.channel
        query, key, value = x @ layer.project
        heads = [(query[:, h] @ key[:, h].T / 2**0.5).softmax(1) @ value[:, h] for h in (slice(2), slice(2, 4))]
        x = x + torch.cat(heads, 1) @ layer.merge
        expected.append((x + layer.feed(x)).mean(0))
    members = torch.tensor([[[1.0, 1, 0, 0, 0, 0], [0, 0, 1, 1, 1, 0], [0] * 6]])
    torch.testing.assert_close(layer(keys, members)[0], torch.stack([*expected, torch.zeros(D)]))


def test_the_forest_finds_the_leaves_that_lightgbm_does():
    random = np.random.default_rng(0)
    x = np.column_stack([random.integers(40, size=(3000, 2)), random.normal(size=3000).round(1)]).astype(np.float32)
    y = (x[:, 0] % 3 == x[:, 1] % 3) ^ (x[:, 2] > 0.3)
    settings = {"objective": "binary", "num_leaves": 15, "max_depth": 6}
    data = LightGbmDataset(data=x.copy(), label=y, weight=None, categorical_feature=[0, 1])
    forest = Forest(12, 15, 6, 2)
    values = forest.load(boosted_trees(settings, 10, data))
    x[::7, 0] = 999  # a category that it has not seen
    found = values[forest(torch.from_numpy(x)[None])].sum(2)[0]
    np.testing.assert_allclose(found.sigmoid(), boosted_scores(settings, 10, data, data, x), atol=1e-6)
