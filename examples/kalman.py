"""A Kalman filter that learns its noise, by the likelihood of what it observes. It is a `scan` over `rnnx.linalg`.

    python examples/kalman.py

The tracks are made up: a point drifts in a plane, pushed at random, and a sensor reports its position with an error.
The filter never sees the true positions, which only score it.
"""

import argparse
import math

import numpy as np

import rnnx
from rnnx import Tensor, linalg, nn, optim

# The hidden state is a position and a velocity. A push changes the velocity.
MOVE = np.float32([[1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 1, 0], [0, 0, 0, 1]])
SEE, PUSH = np.eye(2, 4, dtype="float32"), np.eye(4, 2, -2, dtype="float32")
TRUE_PUSH, TRUE_ERROR = np.array([[0.04, 0], [0, 0.01]]), np.array([[4, 1.5], [1.5, 1]])  # covariances
STEPS = 60


def invent(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The true positions and the observed ones, each (STEPS, count, 2)."""
    state, positions = rng.standard_normal((count, 4)), []
    for push in rng.multivariate_normal([0, 0], TRUE_PUSH, (STEPS, count)):
        state = state @ MOVE.T + push @ PUSH.T
        positions.append(state @ SEE.T)
    observed = positions + rng.multivariate_normal([0, 0], TRUE_ERROR, (STEPS, count))
    return np.float32(positions), np.float32(observed)


class Covariance(nn.Module):
    """Positive definite whatever is learnt, as the square of a triangle with a positive diagonal."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.log_scales, self.shears = nn.Parameter(rnnx.zeros(size)), nn.Parameter(rnnx.zeros(size, size))

    def forward(self) -> Tensor:
        factor = (rnnx.eye(len(self.shears)) + self.shears.tril(-1)) * self.log_scales.exp()
        return factor @ factor.T


class Filter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.push, self.error = Covariance(2), Covariance(2)

    def forward(self, observed: np.ndarray) -> tuple[Tensor, Tensor]:
        """Each step's estimate of the position, and the negative log-likelihood of its observation."""
        move, see, push = map(rnnx.tensor, (MOVE, SEE, PUSH))
        drift, error = push @ self.push() @ push.T, self.error()

        def step(belief: tuple[Tensor, Tensor], y: Tensor) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
            mean, spread = belief[0] @ move.T, move @ belief[1] @ move.T + drift
            factor = linalg.cholesky(see @ spread @ see.T + error)
            # Both are in units of the observation's own spread, which makes the update a plain product.
            surprise = linalg.solve_triangular(factor, (y - mean @ see.T)[..., None], upper=False)
            gain = linalg.solve_triangular(factor, see @ spread, upper=False).mT
            mean, spread = mean + (gain @ surprise)[..., 0], spread - gain @ gain.mT
            cost = surprise.square().sum((1, 2)) / 2 + factor.diagonal(0, 1, 2).log().sum(1) + math.log(2 * math.pi)
            return (mean, spread), (mean @ see.T, cost)

        tracks = observed.shape[1]
        return rnnx.scan(step, (rnnx.zeros(tracks, 4), rnnx.eye(4).expand(tracks, 4, 4)), observed)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=300)
    args, rng = parser.parse_args(), np.random.default_rng(0)
    model, (positions, observed) = Filter(), invent(rng, 500)
    adam = optim.Adam(model.parameters())

    def distance() -> float:
        with rnnx.no_grad():
            return (model(observed)[0] - positions).square().sum(-1).mean().sqrt().item()

    untrained = distance()
    for update in range(args.updates):
        adam.lr = 0.1 * (1 - update / args.updates)
        adam.zero_grad()
        model(invent(rng, 32)[1])[1].mean().backward()
        adam.step()

    print(rnnx.explain(model, observed))
    for name, learnt, true in (("push", model.push, TRUE_PUSH), ("sensor's error", model.error, TRUE_ERROR)):
        print(f"covariance of the {name}: {np.round(learnt().tolist(), 3).tolist()}, and in truth {true.tolist()}")
    print(f"distance from the true position: {distance():.3f}, against {untrained:.3f} untrained")


if __name__ == "__main__":
    main()
