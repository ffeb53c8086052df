"""Places inside a network where others may listen: further heads, and explanations."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn


class Tap(nn.Identity):
    def __init__(self, name: str, labels: Sequence[str] = ()) -> None:
        """`labels` name the entries of the last axis."""
        super().__init__()
        self.name, self.labels = name, labels


def taps(network: nn.Module, *names: str) -> list[Tap]:
    return [module for module in network.modules() if isinstance(module, Tap) and module.name in names]


@contextmanager
def listening(places: Sequence[Tap]) -> Iterator[dict[Tap, Tensor]]:
    heard: dict[Tap, Tensor] = {}
    with ExitStack() as hooks:
        for tap in places:
            hooks.enter_context(tap.register_forward_hook(lambda tap, _, x: heard.update({tap: x})))
        yield heard
