"""SAC's three losses (Haarnoja et al. 2018b). Each gives one value per row.

`q` is always [heads, rows], and the others are [rows].
"""

from torch import Tensor
from torch.nn import functional


def soft_value(q: Tensor, log_density: Tensor, temperature: float) -> Tensor:
    """The lowest Q less temperature * log p (eq. 3), for an action drawn from the policy.

    The minimum over the heads counters overestimation (Fujimoto et al. 2018).
    """
    return q.min(dim=0).values.sub(log_density, alpha=temperature)


def critic_loss(q: Tensor, target: Tensor) -> Tensor:
    """(Q - target)^2 / 2, summed over the heads (eq. 5), for the action that was taken."""
    return functional.mse_loss(q, target.expand_as(q), reduction="none").sum(dim=0) / 2


def actor_loss(q: Tensor, log_density: Tensor, temperature: float) -> Tensor:
    """temperature * log p less the lowest Q (eq. 9), for an action drawn from the policy."""
    return -soft_value(q, log_density, temperature)


def temperature_loss(log_temperature: Tensor, log_density: Tensor, wanted: float) -> Tensor:
    """-log T (log p + wanted), so T rises while the entropy is below `wanted` (eq. 18).

    The paper has T for log T. This way the steps of T do not depend on its size.
    """
    return log_temperature * (-wanted - log_density.detach())
