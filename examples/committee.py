"""A model of one's own: the mean logit of several `cross` networks, each on its own part of every embedding."""

import torch
from pydantic import PositiveInt
from torch import nn

from rankd_training.models.cross import Cross
from rankd_training.models.network import Network


class Committee(Network):
    """For one label and no history. In training each row goes to one member, so that their errors differ."""

    class Config(Cross.Config):
        members: PositiveInt = 3

        def needs_history(self):
            return False

    def __init__(self, sizes, config):
        super().__init__(sizes, config)
        self.dim = sizes.dim // config.members
        self.members = nn.ModuleList(Cross(sizes._replace(dim=self.dim), config) for _ in range(config.members))

    def forward(self, fields):
        count, logits = len(self.members), []
        split = self.training and len(fields.user) >= count
        for k, member in enumerate(self.members):
            own = fields._replace(
                **{side: getattr(fields, side)[..., k * self.dim : (k + 1) * self.dim] for side in ("user", "item")}
            )
            if split:
                own = own._make(x.tensor_split(count)[k] if torch.is_tensor(x) else x for x in own)
            logits.append(member(own))
        return torch.cat(logits) if split else sum(logits) / count
