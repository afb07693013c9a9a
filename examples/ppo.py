"""Recurrent PPO in PyTorch on a memory task, once with its cell fused by rnnx and once with a Python loop.

    python examples/ppo.py [--iterations 20] [--corridor 12]

An episode shows one of two cues at its first step. After a corridor of random length, the agent is paid for naming it.
"""

import argparse
import time

import torch
from torch import nn
from torch.distributions import Categorical

import rnnx

ENVIRONMENTS, STEPS, HIDDEN, EPOCHS, MINIBATCHES = 32, 128, 64, 4, 2
DISCOUNT, TRACE, CLIP = 0.99, 0.95, 0.2


class Corridors:
    """An observation is the cue, as -1 or 1 and afterwards 0, and whether this step is the one that counts."""

    def __init__(self, longest: int):
        self.longest = longest
        self.cue, self.left = torch.zeros(2, ENVIRONMENTS, dtype=torch.long)
        self._restart(torch.ones(ENVIRONMENTS, dtype=torch.bool))

    def _restart(self, fresh):
        self.fresh = fresh
        self.cue = torch.where(fresh, torch.randint(2, fresh.shape), self.cue)
        self.left = torch.where(fresh, torch.randint(1, self.longest + 1, fresh.shape), self.left - 1)

    def observe(self):
        return torch.stack([(2 * self.cue - 1) * self.fresh, self.left == 0], -1).float()

    def step(self, action):
        done = self.left == 0
        reward = (done & (action == self.cue)).float()
        self._restart(done)
        return reward, done


class Cell(nn.Module):
    """A minimal gated unit with layer normalisation, which PyTorch has no kernel for."""

    def __init__(self):
        super().__init__()
        self.wx, self.wh = nn.Linear(HIDDEN, 2 * HIDDEN), nn.Linear(HIDDEN, 2 * HIDDEN, bias=False)
        self.norm = nn.LayerNorm(2 * HIDDEN)

    def forward(self, x, h):
        gate, candidate = self.norm(self.wx(x) + self.wh(h)).chunk(2, -1)
        return torch.lerp(h, candidate.tanh(), torch.sigmoid(gate - 1))


class Looped(nn.Module):
    """What has to be written without `fuse`."""

    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def step(self, x, h, reset):
        h = self.cell(x, h * ~reset[:, None])
        return h, h

    def forward(self, x, h, reset):
        outputs = []
        for frame, fresh in zip(x, reset, strict=True):
            y, h = self.step(frame, h, fresh)
            outputs.append(y)
        return torch.stack(outputs), h


class Agent(nn.Module):
    def __init__(self, fused: bool):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(2, HIDDEN), nn.Tanh())
        self.core = rnnx.interop.fuse(Cell(), state_size=HIDDEN) if fused else Looped(Cell())
        self.actor, self.critic = nn.Linear(HIDDEN, 2), nn.Linear(HIDDEN, 1)

    def heads(self, y):
        return Categorical(logits=self.actor(y), validate_args=False), self.critic(y).squeeze(-1)


@torch.no_grad()
def roll_out(agent, corridors, h):
    """(steps, environments) of everything that the updates need, the share of right answers, and the last state."""
    steps = []
    for _ in range(STEPS):
        seen, fresh = corridors.observe(), corridors.fresh
        y, h = agent.core.step(agent.encoder(seen), h, reset=fresh)
        policy, value = agent.heads(y)
        action = policy.sample()
        steps.append((seen, fresh, action, policy.log_prob(action), value, *corridors.step(action)))
    seen, fresh, actions, log_chances, values, rewards, done = map(torch.stack, zip(*steps, strict=True))

    _, ahead = agent.heads(agent.core.step(agent.encoder(corridors.observe()), h, reset=corridors.fresh)[0])
    advantages, running = torch.empty_like(values), 0
    for t in reversed(range(STEPS)):
        running = rewards[t] - values[t] + DISCOUNT * ~done[t] * (ahead + TRACE * running)
        advantages[t], ahead = running, values[t]
    return (seen, fresh, actions, log_chances, advantages, advantages + values), rewards.sum() / done.sum(), h


def update(agent, adam, start, rollout):
    for _ in range(EPOCHS):
        for rows in torch.randperm(ENVIRONMENTS).chunk(MINIBATCHES):
            seen, fresh, actions, log_chances, advantages, returns = (part[:, rows] for part in rollout)
            y, _ = agent.core(agent.encoder(seen), start[rows], reset=fresh)
            policy, values = agent.heads(y)
            ratio = (policy.log_prob(actions) - log_chances).exp()
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            loss = (0.5 * (values - returns) ** 2 - gain - 0.01 * policy.entropy()).mean()
            adam.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            adam.step()


def train(fused: bool, iterations: int, corridor: int) -> tuple[float, float]:
    """The last share of right answers, and the first."""
    torch.manual_seed(0)
    agent, corridors, h = Agent(fused), Corridors(corridor), torch.zeros(ENVIRONMENTS, HIDDEN)
    adam, scores, times = torch.optim.Adam(agent.parameters(), 2e-3), [], []
    for _ in range(iterations):
        began, start = time.perf_counter(), h
        rollout, score, h = roll_out(agent, corridors, start)
        rolled = time.perf_counter()
        update(agent, adam, start, rollout)
        scores.append(float(score))
        times.append((rolled - began, time.perf_counter() - rolled))
    rolling, updating = 1e3 * torch.tensor(times).median(0).values
    name = "fused" if fused else "looped"
    print(f"{name:6}  a rollout takes {rolling:.0f} ms and its updates {updating:.0f} ms; {scores[-1]:.0%} right")
    return scores[-1], scores[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=20)
    parser.add_argument("--corridor", type=int, default=12, help="its greatest length")
    args = parser.parse_args()
    if args.iterations < 1 or not 1 <= args.corridor < STEPS:
        parser.error(f"--iterations must be at least 1, and --corridor from 1 to {STEPS - 1}")
    train(False, args.iterations, args.corridor)
    trained, untrained = train(True, args.iterations, args.corridor)
    print(f"Right answers with fuse: {trained:.3f}, before training {untrained:.3f}")


if __name__ == "__main__":
    main()
