"""A user's PyTorch cell, which a stored layer names."""

import torch


class Leaky(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(5, 2)

    def forward(self, x, h):
        return 0.5 * h + self.mix(torch.cat([x, h], -1)).tanh()
