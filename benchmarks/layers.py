"""Compare our layers' outputs with those of three model zoos, given the same weights and inputs.

Each pair must agree. If it differs for a known reason, it must agree once that difference is corrected for.
"""

import argparse
import importlib
import importlib.util
import sys
from itertools import combinations
from types import ModuleType, SimpleNamespace

import torch
from torch import nn

from rankd_training.layers.attention import TargetAttention
from rankd_training.layers.bilinear import Bilinear
from rankd_training.layers.field_aware import FieldAware
from rankd_training.layers.fields import History, Sizes
from rankd_training.layers.normalisation import Dice
from rankd_training.layers.pairs import FieldPairs, bi_interaction, inner
from rankd_training.layers.recurrent import AttentionalGRU
from rankd_training.layers.senet import Senet
from rankd_training.models.afm import AFM
from rankd_training.models.autoint import SelfAttention
from rankd_training.models.dcn import CrossNetwork
from rankd_training.models.mind import CapsuleRouting
from rankd_training.models.xdeepfm import CIN

N, U, I, D, T = 7, 5, 7, 8, 6  # noqa: E741
F, PAIRS = U + I, list(combinations(range(U + I), 2))
SIZES = Sizes(D, U, I, 1, 1, 0, 0, ())
failures = []


def peer(name):
    """Import a zoo's module without running its packages' __init__, one of which asks PyPI for a newer version."""
    parts = name.split(".")
    for package in (".".join(parts[:k]) for k in range(1, len(parts))):
        if package not in sys.modules:
            module = ModuleType(package)
            module.__path__ = importlib.util.find_spec(package).submodule_search_locations
            sys.modules[package] = module
    return importlib.import_module(name)


def filled(module, *values):
    """Set a module's parameters to these values, in order, and return it in evaluation mode."""
    for parameter, value in zip(module.parameters(), values, strict=True):
        parameter.copy_(
            torch.as_tensor(value).expand_as(parameter) if isinstance(value, int) else value.reshape_as(parameter)
        )
    return module.eval()


def randomised(module):
    for parameter in module.parameters():
        parameter.normal_(0, 0.3)
    return module.eval()


def row(layer, zoo, ours, theirs, reason="", allowed=None):
    """Print the largest relative difference between two outputs, and record a failure if it is unexplained.

    `reason` says why they should differ, and `allowed` is the pair of outputs after correcting for that.
    """

    def gap(a, b):
        return float((a.flatten() - b.flatten()).abs().max() / b.abs().max())

    found, rest = gap(ours, theirs), gap(*allowed) if allowed else None
    if not (found > 1e-4 and (rest or 0) < 1e-5 if reason else found < 1e-5):
        failures.append(f"{layer}, {zoo}")
    print(f"| {layer} | {zoo} | {found:.0e} | {reason} | {'' if rest is None else f'{rest:.0e}'} |")


def pairs_and_gates():
    """Compare the pairwise interactions and SENET."""
    ours, fuxi = bi_interaction(user, item), peer(f"{FUXI}.interactions.inner_product").InnerProductInteraction
    row("FM", "Torch-RecHub", ours.sum(2), rechub.FM()(x))
    row("FM", "DeepCTR-Torch", ours.sum(2), deepctr.FM()(x))
    row("Bi-interaction", "DeepCTR-Torch", ours, deepctr.BiInteractionPooling()(x))
    row("Bi-interaction", "FuxiCTR", ours, fuxi(F, "bi_interaction")(x))
    order = [k for side in (0, 1, 2) for k, pair in enumerate(PAIRS) if sum(f >= U for f in pair) == side]

    def whole(parts):
        return torch.cat([part.expand(1, N, *part.shape[2:]) for part in parts], 2)[0]

    shared, own = FieldPairs(U, I).map(user, item, inner)
    row("Inner products", "FuxiCTR", whole(shared + own), fuxi(F, "inner_product")(x)[:, order])
    row("Inner products", "DeepCTR-Torch", whole(shared + own), deepctr.InnerProductLayer()(x.split(1, 1))[:, order])
    extras = torch.randn(1, 1, U, 1 + F * D), torch.randn(1, N, I, 1 + F * D)
    ours = FieldAware(SIZES, U, I)(SimpleNamespace(user_extra=extras[0], item_extra=extras[1]), user, item).total()
    row("Field-aware products", "Torch-RecHub", ours, rechub.FFM(F)(whole(extras)[:, :, 1:].view(N, F, F, D)).sum(1))
    for kind in ("all", "each", "interaction"):
        found, w = (layer := Bilinear(U, I, D, kind))(user, item), list(layer.weight)
        ours = whole([found.user, (found.left.view(1, 1, U, I, D) * item.unsqueeze(2)).flatten(2, 3), found.item])
        w += w[:1] * (kind == "each")  # they keep one for the last field, which is never on the left
        theirs = {
            "Torch-RecHub": filled(rechub.BiLinearInteractionLayer(D, F, f"field_{kind}"), *(m.T for m in w)),
            "DeepCTR-Torch": filled(deepctr.BilinearInteraction(F, D, kind), *(m.T for m in w)),
            "FuxiCTR": filled(
                peer(f"{FUXI}.interactions.bilinear_interaction").BilinearInteraction(F, D, f"field_{kind}"),
                torch.stack(w),
            ),
        }
        for zoo, module in theirs.items():
            row(f"Bilinear, {kind}", zoo, ours, module(x)[:, order])
    senet, fuxi = randomised(Senet(U, I, 3, "mean")), peer(f"{FUXI}.attentions.squeeze_excitation").SqueezeExcitation
    for zoo, layer in {"Torch-RecHub": rechub.SENETLayer, "DeepCTR-Torch": deepctr.SENETLayer, "FuxiCTR": fuxi}.items():
        theirs = filled(layer(F, 3), torch.cat([senet.user, senet.item]).T, senet.out.T)
        row("SENET, mean", zoo, x * senet(user, item).values[0, :, :, None], theirs(x))
    afm = randomised(AFM(SIZES, AFM.Config(type="afm")))
    ours, theirs = afm.interact(None, user, item), filled(deepctr.AFMLayer(D, 16), afm.weight, afm.bias, afm.h, afm.p)
    theirs, reason = theirs(x.split(1, 1)), "Ours is times the number of pairs, so that even attention is an FM."
    row("AFM", "DeepCTR-Torch", ours, theirs, reason, (ours / len(PAIRS), theirs))


def deep_layers():
    """Compare the cross networks, CIN and AutoInt's self-attention."""
    flat, fuxi = x.flatten(1), peer(f"{FUXI}.interactions.cross_net")
    for version, kind in {1: "vector", 2: "matrix"}.items():
        layer = randomised(CrossNetwork(U * D, I * D, 2, version))
        ours = layer(user.flatten(2), item.flatten(2))
        w, b = layer.weight.mT, layer.bias
        name = f"Cross network {version}"
        row(name, "DeepCTR-Torch", ours, filled(deepctr.CrossNet(F * D, 2, kind), w, b)(flat))
        if version == 1:
            row(name, "FuxiCTR", ours, filled(fuxi.CrossNet(F * D, 2), b[0], w[0], b[1], w[1])(flat))
            row(name, "Torch-RecHub", ours, filled(rechub.CrossNetwork(F * D, 2), *w, *b)(flat))
            continue
        row(name, "FuxiCTR", ours, filled(fuxi.CrossNetV2(F * D, 2), w[0], b[0], w[1], b[1])(flat))
        theirs = filled(rechub.CrossNetV2(F * D, 2), *w, *b)(flat)
        b.zero_()
        allowed = layer(user.flatten(2), item.flatten(2)), filled(rechub.CrossNetV2(F * D, 2), *w, *b)(flat)
        reason = "It adds the bias outside the product; the paper has it inside."
        row(name, "Torch-RecHub", ours, theirs, reason, allowed)
    cin = CIN(F, (4, 3))
    first, second = (w.T for w in cin.weights)
    theirs = filled(deepctr.CIN(F, (4, 3), "linear", split_half=False), first, 0, second, 0)
    row("CIN, without activation", "DeepCTR-Torch", cin(x[None]), theirs(x))
    swapped = [w.T.view(w.shape[1], -1, F).mT for w in cin.weights]  # these two put x0 first in each product
    fuxi = peer(f"{FUXI}.interactions.compressed_interaction_net").CompressedInteractionNet(F, [4, 3])
    row("CIN", "FuxiCTR", cin(x[None]).sum(2), filled(fuxi, 1, 0, swapped[0], 0, swapped[1], 0)(x))

    def both(x):
        return cin(x[None]).sum(2), filled(rechub.CIN(F, [4, 3], False), swapped[0], 0, swapped[1], 0, 1, 0)(x)

    plain = both(x)
    for weight in cin.weights:  # with positive weights and inputs, ReLU changes nothing
        weight.abs_()
    row("CIN", "Torch-RecHub", *plain, "It applies ReLU; the paper does not.", both(x.abs()))
    w = (layer := randomised(SelfAttention(D, 2, D // 2))).weight.split(D, 1)
    row("AutoInt", "DeepCTR-Torch", ours := layer(x[None]), filled(deepctr.InteractingLayer(D, 2), *w)(x))
    plain = (theirs := filled(rechub.InteractingLayer(D, 2), *(m.T for m in w)))(x)
    theirs.scale = 1
    row("AutoInt", "Torch-RecHub", ours, plain, "It scales the dot product; the paper does not.", (ours, theirs(x)))


def sequences():
    """Compare the layers that read a history: Dice, DIN's attention, AUGRU and capsule routing."""
    keys, query, s, dice = torch.randn(1, T, 1, D), item[:, :, :1], torch.randn(N, D), randomised(Dice(D))
    theirs = filled(peer("deepctr_torch.layers.activation").Dice(D, epsilon=1e-5), dice.alpha, *dice.norm.parameters())
    row("Dice", "DeepCTR-Torch", dice(s), theirs(s))
    dice.alpha.fill_(0.25)
    theirs = filled(peer("torch_rechub.basic.activation").Dice(), dice.alpha[0])
    reason = "It normalises each row over its channels, not each channel over the data."
    row("Dice", "Torch-RecHub", dice(s), theirs(s), reason)
    ours = randomised(TargetAttention(D, 5))
    values = ours.first.flatten(0, 1).T, ours.first_bias, *ours.dice.parameters(), ours.out, ours.out_bias
    unit = filled(peer("deepctr_torch.layers.core").LocalActivationUnit((5,), D, "dice"), *values)
    unit.dnn.activation_layers[0].bn.eps, tiled = 1e-5, keys[:, :, 0].expand(N, T, D)
    found = ours(History(keys, query, torch.ones(1, T), None))
    row("DIN's attention", "DeepCTR-Torch", found, unit(query[0], tiled).mT @ tiled)
    cell, attention = randomised(AttentionalGRU(D)), torch.rand(1, N, T)
    parts = zip(cell.on_input.split(D, 1), cell.on_state.split(D, 1), cell.bias.split(D), strict=True)
    update, reset, new = parts
    rechubs = filled(peer("torch_rechub.models.ranking.dien").AUGRU_Cell(D), *update, *reset, *new)
    deepctrs = peer("deepctr_torch.layers.sequence").AUGRUCell(D, D)
    on_input, on_state, bias = (torch.cat(three, -1) for three in zip(reset, update, new, strict=True))
    deepctrs.weight_ih, deepctrs.weight_hh, deepctrs.bias_ih = map(nn.Parameter, (on_input.T, on_state.T, bias))
    for zoo, step in {"Torch-RecHub": rechubs, "DeepCTR-Torch": deepctrs}.items():
        state = torch.zeros(N, D)
        for t in reversed(range(T)):
            state = step(tiled[:, t], state, attention[0, :, t, None])
        row("AUGRU", zoo, cell(keys[:, :, 0], attention)[0], state)
    routing, mask = randomised(CapsuleRouting(D, T, 4, 3)), torch.ones(1, T)
    theirs = filled(rechub.CapsuleNetwork(D, T, 0), 0, routing.mapping.T)(keys[:, :, 0], mask)
    reason = (
        "It draws new logits at each call and takes the softmax over entries; ours is over interests, as in the paper."
    )
    row("Capsule routing", "Torch-RecHub", routing(keys[:, :, 0], mask), theirs, reason)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    FUXI, deepctr = "fuxictr.pytorch.layers", peer("deepctr_torch.layers.interaction")
    rechub = importlib.import_module("torch_rechub.basic.layers")
    user, item = torch.randn(1, 1, U, D), torch.randn(1, N, I, D)
    x = torch.cat([user.expand(1, N, U, D), item], 2)[0]
    print("| Layer | Peer | Largest relative difference | Why | After allowing for it |")
    pairs_and_gates()
    deep_layers()
    sequences()
    sys.exit(f"Unexplained: {'; '.join(failures)}" if failures else 0)
