"""A small transformer decoder, with or without a key-value cache in a buffer."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, LAYERS, LONGEST = 16, 2, 2, 32


class Decoder(nn.Module):
    def __init__(self, cached=True):
        super().__init__()
        self.embed, self.place = nn.Embedding(50, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.project = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(LAYERS))
        self.mix = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, 50)
        self.register_buffer("cache", torch.zeros(LAYERS, 2, 1, HEADS, LONGEST, WIDTH // HEADS) if cached else None)
        self.requires_grad_(False)

    def forward(self, ids, positions):
        x = self.embed(ids) + self.place(positions)
        for layer in range(LAYERS):
            q, k, v = self.project[layer](x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            seen = positions
            if self.cache is not None:
                k, v = (self.cache[layer, i].index_copy_(2, positions, new) for i, new in enumerate((k, v)))
                seen = torch.arange(LONGEST)
            mixed = F.scaled_dot_product_attention(q, k, v, seen <= positions[:, None])
            x += F.silu(self.mix[layer](mixed.transpose(1, 2).flatten(2)))
        return self.head(x)
