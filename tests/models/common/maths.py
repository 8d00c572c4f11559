"""The arithmetic that the test models share. Tensors are [batch, tokens, ...]."""

import torch
from torch import nn

HEADS = 2


class RMSNorm(nn.Module):
    def __init__(self, size, dtype=None):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size, dtype=dtype))

    def forward(self, x):
        return (self.weight * x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def frequencies(size, device=None):
    return 1 / 100 ** (torch.arange(0, size, 2, device=device).float() / size)


def attend(mixed, cos, sin, blocked, past):
    """Attention with rotary positions. Returns its output, and the keys and values so far."""
    query, key, value = mixed.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).float()
    cos, sin = cos[:, None], sin[:, None]
    query, key = (
        torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in (query.chunk(2, -1), key.chunk(2, -1))
    )
    if past is not None:
        key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
    weights = (query @ key.transpose(2, 3) / 2).masked_fill(blocked, -1e9).softmax(-1)
    return (weights @ value).transpose(1, 2).flatten(2).to(mixed.dtype), (key, value)


def causal_mask(length, earlier, padding, device):
    blocked = torch.ones(length, earlier + length, dtype=torch.bool, device=device).triu(earlier + 1)[None, None]
    return blocked if padding is None else blocked | (padding == 0)[:, None, None, :]


def next_token_loss(logits, labels):
    if labels is not None:
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


def reorder(past, beams):
    return tuple((key[beams], value[beams]) for key, value in past)
