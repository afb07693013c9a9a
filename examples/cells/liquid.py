"""A cell in continuous time, for series whose steps are uneven."""

import rnnx
from rnnx import Tensor, nn


class CfC(nn.Cell):
    """Hasani et al., 2022. It takes features, or a dict of `features` and the time `elapsed` since the last step."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(state_size=hidden)
        self.backbone = nn.Linear(inputs + hidden, hidden)
        self.heads = nn.Linear(hidden, 4 * hidden)

    def forward(self, x: Tensor | dict[str, Tensor], h: Tensor) -> Tensor:
        features, elapsed = (x["features"], x["elapsed"][:, None]) if isinstance(x, dict) else (x, 1.0)
        shared = 1.7159 * (2 / 3 * self.backbone(rnnx.cat([features, h], -1))).tanh()
        early, late, rate, offset = self.heads(shared).chunk(4, -1)
        return rnnx.lerp(early.tanh(), late.tanh(), (rate * elapsed + offset).sigmoid())
