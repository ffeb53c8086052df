"""xDeepFM (Lian et al. 2018) adds a linear term, a compressed interaction network (CIN) and an MLP."""

from itertools import pairwise

from torch import Tensor, nn

from rankd_training.layers.fields import Fields, Sizes
from rankd_training.layers.pairs import tiled
from rankd_training.layers.shapes import join, reshape
from rankd_training.layers.terms import weights
from rankd_training.models.network import DeepConfig, OverFields, Widths


class CIN(nn.Module):
    """A compressed interaction layer is `x^k_h = Σ_ij W^k_hij x^{k−1}_i ⊙ x^0_j`, with no activation."""

    def __init__(self, fields: int, maps: Widths) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights(a * fields, b, fan_in=a * fields) for a, b in pairwise([fields, *maps]))

    def forward(self, fields: Tensor) -> Tensor:
        """Return every layer's feature maps summed over D, of shape [B, N, all maps], from `fields` [B, N, F, D]."""
        x = x0 = fields.transpose(2, 3)
        pooled = []
        for weight in self.weights:
            x = reshape(x.unsqueeze(4) * x0.unsqueeze(3), 0, 0, 0, -1) @ weight
            pooled.append(x.sum(2))
        return join(pooled, 2)


class XDeepFM(OverFields):
    """The logit is `linear + wᵀ CIN(e) + MLP(e)`."""

    class Config(DeepConfig):
        maps: Widths = (16, 16)
        """The number of feature maps in each layer of the compressed interaction network (CIN)."""

    def __init__(self, sizes: Sizes, config: Config) -> None:
        super().__init__(sizes, config)
        self.cin = CIN(self.users + self.items, config.maps)
        self.deep = self.tower(config)
        self.out = weights(sum(config.maps), 1, fan_in=sum(config.maps))

    def interact(self, fields: Fields, user: Tensor, item: Tensor) -> Tensor:
        logits: Tensor = (self.cin(tiled(user, item)) @ self.out).squeeze(2) + self.deep(fields, [user], [item])
        return logits
