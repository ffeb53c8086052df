"""This example of a custom model averages several `cross` networks, each on its own slice of every embedding."""

import torch
from pydantic import PositiveInt
from torch import nn

from rankd_training.models.cross import Cross
from rankd_training.models.network import Network


class Committee(Network):
    """An ensemble for one label and no history. Its logit is the mean of its members' logits.

    In training each request goes to one member only, so that the members' errors differ.
    """

    class Config(Cross.Config):
        members: PositiveInt = 3
        """The number of networks. Each reads `dim / members` entries of every embedding."""

        def needs_history(self):
            return False

    def __init__(self, sizes, config):
        super().__init__(sizes, config)
        self.dim = sizes.dim // config.members
        self.members = nn.ModuleList(Cross(sizes._replace(dim=self.dim), config) for _ in range(config.members))

    def forward(self, fields):
        count = len(self.members)
        split_batch = self.training and len(fields.user) >= count
        logits = []
        for k, member in enumerate(self.members):
            columns = slice(k * self.dim, (k + 1) * self.dim)
            share = fields._replace(user=fields.user[..., columns], item=fields.item[..., columns])
            if split_batch:
                share = share._make(x.tensor_split(count)[k] if torch.is_tensor(x) else x for x in share)
            logits.append(member(share))
        return torch.cat(logits) if split_batch else sum(logits) / count
