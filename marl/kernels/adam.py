"""Adam (Kingma and Ba 2015), as `torch.optim.Adam` does it."""

import math

from marl.kernels import Array, f32, kernel

BETAS, EPSILON = (0.9, 0.999), 1e-5


@kernel
def norm(values: Array) -> float:
    total = 0.0
    for i in range(len(values)):
        total += float(values[i]) ** 2
    return math.sqrt(total)


@kernel
def step(
    weight: Array, gradient: Array, first: Array, second: Array, count: Array, lr: float
) -> None:
    """In place, on one parameter and its moments, all flat. `count` holds its steps so far."""
    count[0] += 1
    size = f32(lr / (1 - BETAS[0] ** float(count[0])))
    correction = f32(1 / math.sqrt(1 - BETAS[1] ** float(count[0])))
    for i in range(len(weight)):
        first[i] += f32(1 - BETAS[0]) * (gradient[i] - first[i])
        second[i] = f32(BETAS[1]) * second[i] + f32(1 - BETAS[1]) * gradient[i] * gradient[i]
    for i in range(len(weight)):
        weight[i] -= size * first[i] / (math.sqrt(second[i]) * correction + f32(EPSILON))
