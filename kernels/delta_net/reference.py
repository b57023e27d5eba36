import torch
import torch.nn.functional as F
from torch import Tensor

from bringup.kernels.batch import CHUNK, Batch, runs
from bringup.kernels.delta_net import L2_EPS, DeltaState, DeltaWeights
from bringup.kernels.linear import Rows
from bringup.kernels.norm.reference import rms_norm


def delta_net(
    qkvz: Tensor, ab: Tensor, weights: DeltaWeights, state: DeltaState, batch: Batch
) -> Rows:
    """qkvz: [rows, channels + value heads x size]. ab: [rows, 2 x value heads]."""
    _, heads, size, _ = state.matrix.shape
    inputs, z = qkvz.tensor_split((weights.conv.shape[1],), dim=1)
    a, b = ab.float().chunk(2, dim=1)
    log_decay, beta = weights.decay_rate * F.softplus(a + weights.dt_bias), b.sigmoid()

    out = qkvz.new_zeros(len(qkvz), heads, size, dtype=torch.float32)
    for slot, rows, position in runs(batch):
        mixed = _convolve(inputs[rows], weights.conv, state.inputs[slot], position)
        qk, v = mixed.unflatten(1, (-1, size)).tensor_split((2 * weights.key_heads,), dim=1)
        qk = qk * (qk.square().sum(2, keepdim=True) + L2_EPS).rsqrt()
        q, k = qk.repeat_interleave(heads // weights.key_heads, dim=1).chunk(2, dim=1)
        if position == 0:
            state.matrix[slot] = 0
        by_head = (q, k, v, log_decay[rows], beta[rows], out[rows])
        chunks = (x.transpose(0, 1).split(CHUNK, dim=1) for x in by_head)
        for *chunk, result in zip(*chunks, strict=True):
            result.copy_(_advance(state.matrix[slot], *chunk))
    gated = rms_norm(out * size**-0.5, weights.norm).flatten(1) * F.silu(z.float())
    return Rows(gated.to(qkvz.dtype))


def _convolve(x: Tensor, taps: Tensor, ring: Tensor, position: int) -> Tensor:
    """x: [rows, channels], from `position` on. Leaves its last rows in `ring`."""
    width, rows = len(taps), len(x)
    places = torch.arange(position - width + 1, position + rows, device=x.device)
    before = places[: width - 1]
    history = torch.cat((torch.where(before[:, None] >= 0, ring[before % width], 0), x))
    ring[places[-width:] % width] = history[-width:]
    return F.silu(torch.stack([history[i : i + rows] * taps[i] for i in range(width)]).sum(0))


def _advance(
    matrix: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> Tensor:
    """Runs `S <- decay S; S <- S + k (beta (v - S'k))'; o = S'q` over a chunk at once, in place.

    matrix: [heads, size, size]. q, k, v: [heads, rows, size]. log_decay, beta: [heads, rows].
    """
    total, beta = log_decay.cumsum(1)[..., None], beta[..., None]
    between = (total - total.mT).tril().exp().tril()  # [heads, i, j] decay from row j to row i
    # Each row's update depends on those before it, through a unit lower triangular system.
    updates = torch.linalg.solve_triangular(
        beta * (k @ k.mT) * between,
        beta * (v - total.exp() * (k @ matrix)),
        upper=False,
        unitriangular=True,
    )
    out = total.exp() * (q @ matrix) + ((q @ k.mT) * between) @ updates
    matrix.mul_(total[:, -1:].exp()).baddbmm_(k.mT * between[:, -1:], updates)
    return out
