"""Hook points mark activations inside a network, so that code outside it can read them with forward hooks.

Auxiliary heads read the points named "hidden". Explanations read "attention" and "field_weights".
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn


class HookPoint(nn.Identity):
    """A layer that changes nothing, and gives a name to the activation that passes through it."""

    def __init__(self, name: str, labels: Sequence[str] = ()) -> None:
        """`labels` name the entries of the activation's last axis."""
        super().__init__()
        self.name = name
        self.labels = labels


def hook_points(network: nn.Module, *names: str) -> list[HookPoint]:
    """Find the network's hook points that have one of these names."""
    return [module for module in network.modules() if isinstance(module, HookPoint) and module.name in names]


@contextmanager
def record_activations(points: Sequence[HookPoint]) -> Iterator[dict[HookPoint, Tensor]]:
    """Yield a dictionary in which forward passes inside the block leave the activation at each of these points."""
    activations: dict[HookPoint, Tensor] = {}
    with ExitStack() as hooks:
        for point in points:
            hooks.enter_context(point.register_forward_hook(lambda module, _, x: activations.update({module: x})))
        yield activations
