"""PyTorch's linear algebra inside a fused cell."""

import pytest

from rnnx.interop import fuse
from tests.interop.torch.common import BATCH, HIDDEN, STEPS, F, Written, check, flags, leaf, nn, torch

# Each is of a, which is (batch, 3, 3) and needs pivoting; s, which is positive definite;
# its factor c; and b, which is (batch, 3, 2).
EXPRESSIONS = """
L.solve(a, b) + L.solve(A=s, B=b.mT, left=False).mT + L.solve(a, b[..., 0])[..., None] + L.solve_ex(a, b).result
L.inv(a) + torch.inverse(s) + a.inverse() + L.inv_ex(a, check_errors=True).inverse + L.inv_ex(s)[0]
L.cholesky(s) + L.cholesky(s, upper=True) + torch.cholesky(s, True) + s.cholesky() + L.cholesky_ex(s).L
torch.cholesky_solve(b, c) + b.cholesky_solve(c.mT, upper=True) + L.solve_triangular(c, b, upper=False)
torch.cholesky_inverse(c) + c.mT.cholesky_inverse(True)
torch.triangular_solve(b, s)[0] + b.triangular_solve(s, False, True, True).solution
L.det(a) + torch.det(s) / 9 + a.det() + torch.logdet(s) + s.logdet() + sum(L.slogdet(a)) + a.slogdet().logabsdet
L.cholesky_ex(a).info + 3 * L.inv_ex(a * torch.tensor([1, 0, 1])).info + L.det(a * torch.tensor([1, 0, 1]))
L.matrix_power(a, -3) + a.matrix_power(2) + torch.matrix_power(a, 0) + L.diagonal(a)[:, None]
D.MultivariateNormal(b[..., 0], s).log_prob(b[..., 1]) + D.MultivariateNormal(b[..., 0], scale_tril=c).entropy()
D.MultivariateNormal(b[..., 0], 2 * torch.eye(3)).log_prob(b[..., 1])
D.MultivariateNormal(b[..., 0], precision_matrix=s).log_prob(b[..., 1])
D.kl_divergence(D.MultivariateNormal(b[..., 0], s), D.MultivariateNormal(b[..., 1], scale_tril=2 * c))
L.matmul(a, s) / 9 + L.multi_dot([b[..., 0], torch.eye(3), torch.ones(3, 3)])[:, None]
L.matrix_norm(b, keepdim=True) + b[..., 0].diag_embed(dim1=1)
0 * D.MultivariateNormal(b[..., 0], s).rsample() + b[..., 0]
""".strip().splitlines()


def written(function):
    torch.manual_seed(0)
    return fuse(Written(function), HIDDEN, device="numpy")


@pytest.mark.slow(keep=3)
@pytest.mark.filterwarnings("ignore:torch.(cholesky|triangular_solve) is deprecated")
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_pytorchs_spellings_fuse(expression):
    def function(self, x, h):
        b = x.view(-1, 3, 2).tanh()
        s = b @ b.mT + torch.eye(3)
        names = {"torch": torch, "L": torch.linalg, "D": torch.distributions, "b": b, "s": s}
        names |= {"a": 0.2 * b @ b.flip(1).mT + 2 * torch.eye(3).roll(1, 0), "c": torch.linalg.cholesky(s)}
        y = eval(expression, names).reshape(len(x), -1)
        return F.linear(y, torch.ones(HIDDEN, y.shape[1]).cumsum(1) / 9).sin() + 0.5 * h

    check(written(function))


class Kalman(nn.Module):
    def __init__(self):
        super().__init__()
        self.move, self.see = nn.Parameter(0.9 * torch.eye(12) + 0.1 * leaf(12, 12)), nn.Parameter(leaf(4, 12) / 2)

    def forward(self, y, state):
        mean, spread = state[0] @ self.move.T, self.move @ state[1] @ self.move.T + 0.1 * torch.eye(12)
        gain = torch.linalg.solve(self.see @ spread @ self.see.T + torch.eye(4), self.see @ spread).mT
        return mean + (gain @ (y - mean @ self.see.T)[..., None])[..., 0], spread - gain @ self.see @ spread


@pytest.mark.slow
def test_a_kalman_filter_fuses_under_masks():
    check(fuse(Kalman(), (12, (12, 12))), **flags())


def test_a_singular_matrix_raises_pytorchs_error():
    layer = written(lambda self, a, h: torch.linalg.inv(0 * a[:, None] * a[..., None]).sum(1))
    with pytest.raises(torch.linalg.LinAlgError, match="not singular"):
        layer(leaf(STEPS, BATCH, 4))


def test_a_larger_matrix_takes_pytorchs_loop_and_says_why():
    layer = written(lambda self, a, h: torch.linalg.inv(a[:, :1, None].tanh() / 99 + torch.eye(33))[:, 0, :HIDDEN])
    assert "32 x 32" in check(layer, fused=False)
