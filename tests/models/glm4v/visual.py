import torch
from torch import nn


class Tower(nn.Module):
    """One token for each square of four patches, between two markers."""

    def __init__(self, config):
        super().__init__()
        self.side = 2 * config.vision_config["patch_size"]
        self.query_key_value = nn.Linear(3 * self.side**2, config.hidden_size, bias=False)

    def forward(self, images):
        tokens = self.query_key_value(nn.functional.unfold(images, self.side, stride=self.side).transpose(1, 2))
        marker = torch.ones_like(tokens[:, :1])
        return torch.cat([marker, tokens, -marker], 1)
