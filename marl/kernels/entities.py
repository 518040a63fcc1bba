"""The layers that read a list of entities, and the scores of its items, forward and backward.

The items of all rows lie end to end, with no padding, and `owners` holds each one's row, ascending.
`parameters` and `gradient` are those of an MLP (features, WIDTH, WIDTH), as in `layers`. No shape
is checked here: `policies/entities.py` does that.
"""

import math

import numpy as np

from marl.kernels import Array, f32, kernel
from marl.kernels.dense import activate, through_activation
from marl.kernels.layers import BLOCK, NEGLIGIBLE, aligned, multiply
from marl.kernels.simd import TILE_ROWS

WIDTH = 32
"""Of an item's vector. As a constant, it lets each loop over one become a few instructions."""
POOLED = 2 * WIDTH + 1
QUERY = WIDTH + 1
SCORE_SCALE = f32(WIDTH**-0.5)
"""Without it, a gradient step would move scores much further than it moves other logits."""


@kernel
def _transposed(weight: Array, columns: int) -> Array:
    found = aligned(columns * WIDTH)
    for i in range(columns):
        for j in range(WIDTH):
            found[i * WIDTH + j] = weight[j * columns + i]
    return found


@kernel
def _load_block(block: Array, items: Array, first: int, count: int) -> None:
    """Products work on whole tiles, and would read past the end of `items`."""
    values = items[first : first + count].reshape(-1)
    for i in range(len(values)):
        block[i] = values[i]


@kernel
def embed(
    parameters: Array, relu: bool, items: Array, owners: Array, context: Array
) -> tuple[Array, Array]:
    """Both layers' activations [items, WIDTH]. `context` [rows, WIDTH] is added to the first."""
    (total, features), zero, one = items.shape, np.int64(0), np.int64(1)
    bias, second = parameters[features * WIDTH :], parameters[(features + 1) * WIDTH :]
    lower, upper, width = _transposed(parameters, features), _transposed(second, WIDTH), one * WIDTH
    hidden, embedded = aligned((total + TILE_ROWS) * WIDTH), aligned((total + TILE_ROWS) * WIDTH)
    block, start = np.zeros(BLOCK * features, f32), np.zeros(BLOCK * WIDTH, f32)
    for first in range(0, total, BLOCK):
        count = min(BLOCK, total - first)
        _load_block(block, items, first, count)
        for item in range(count):
            own, given = start[item * WIDTH :], context[owners[first + item]]
            for i in range(WIDTH):
                own[i] = given[i] + bias[i]
        below, above = hidden[first * WIDTH :], embedded[first * WIDTH :]
        multiply(below, start, block, lower, (count, features, width), (width, features, one))
        activate(below, count * WIDTH, relu)
        shape, strides = (count, width, width), (zero, width, one)
        multiply(above, second[WIDTH * WIDTH :], below, upper, shape, strides)
        activate(above, count * WIDTH, relu)
    size = total * WIDTH
    return hidden[:size].reshape(total, WIDTH), embedded[:size].reshape(total, WIDTH)


@kernel
def embed_backward(
    parameters: Array,
    relu: bool,
    items: Array,
    owners: Array,
    hidden: Array,
    embedded: Array,
    of_embedded: Array,
    gradient: Array,
    of_context: Array,
) -> None:
    """Add to the parameters' `gradient` and to `of_context`."""
    (total, features), zero, one = items.shape, np.int64(0), np.int64(1)
    second, width = parameters[(features + 1) * WIDTH :], one * WIDTH
    of_lower, of_upper = np.zeros((features + TILE_ROWS) * WIDTH, f32), np.zeros(WIDTH**2, f32)
    of_bias, zeros = np.zeros((2, WIDTH), f32), np.zeros(WIDTH, f32)
    block, upper = np.zeros(BLOCK * features + TILE_ROWS, f32), np.zeros(BLOCK * WIDTH, f32)
    lower = aligned(BLOCK * WIDTH)
    for first in range(0, total, BLOCK):
        count = min(BLOCK, total - first)
        size, below = count * WIDTH, hidden[first:].reshape(-1)
        given = of_embedded[first:].reshape(-1)
        for i in range(size):
            upper[i] = f32(0) if abs(given[i]) < NEGLIGIBLE else given[i]
        through_activation(upper[:size], embedded[first:].reshape(-1), relu)
        multiply(of_upper, of_upper, upper, below, (width, count, width), (width, one, width))
        multiply(lower, zeros, upper, second, (count, width, width), (zero, width, one))
        through_activation(lower[:size], below, relu)
        _load_block(block, items, first, count)
        multiply(of_lower, of_lower, block, lower, (features, count, width), (width, one, features))
        for item in range(count):
            own, first_layer = of_context[owners[first + item]], lower[item * WIDTH :]
            second_layer = upper[item * WIDTH :]
            for i in range(WIDTH):
                own[i] += first_layer[i]
            for i in range(WIDTH):
                of_bias[0, i] += first_layer[i]
            for i in range(WIDTH):
                of_bias[1, i] += second_layer[i]
    of_second = gradient[(features + 1) * WIDTH :]
    for j in range(WIDTH):
        for i in range(features):
            gradient[j * features + i] += of_lower[i * WIDTH + j]
        gradient[features * WIDTH + j] += of_bias[0, j]
        of_second[WIDTH * WIDTH + j] += of_bias[1, j]
    for i in range(WIDTH * WIDTH):
        of_second[i] += of_upper[i]


@kernel
def pool(embedded: Array, owners: Array, rows: int) -> tuple[Array, Array, Array]:
    """[rows, POOLED]: mean, maximum and log count. Also the counts, and each maximum's item."""
    pooled, counts = np.zeros((rows, POOLED), f32), np.zeros(rows, np.int64)
    best = np.zeros((rows, WIDTH), np.int32)
    for item in range(len(owners)):
        row, own = owners[item], embedded[item]
        mean, largest, which = pooled[row], pooled[row, WIDTH:], best[row]
        first = counts[row] == 0
        counts[row] += 1
        for i in range(WIDTH):
            mean[i] += own[i]
        for i in range(WIDTH):
            larger = first | (own[i] > largest[i])
            largest[i] = own[i] if larger else largest[i]
            which[i] = np.int32(item) if larger else which[i]
    for row in range(rows):
        share = f32(1) / f32(max(counts[row], 1))
        for i in range(WIDTH):
            pooled[row, i] *= share
        pooled[row, 2 * WIDTH] = math.log1p(counts[row])
    return pooled, counts, best


@kernel
def pool_backward(
    owners: Array, counts: Array, best: Array, of_pooled: Array, of_embedded: Array
) -> None:
    """Add to `of_embedded`. Of equal items, the first takes the maximum's gradient."""
    for item in range(len(owners)):
        row, own = owners[item], of_embedded[item]
        of_mean, of_largest, which = of_pooled[row], of_pooled[row, WIDTH:], best[row]
        share = f32(1) / f32(counts[row])
        for i in range(WIDTH):
            own[i] += of_mean[i] * share + of_largest[i] * f32(which[i] == np.int32(item))


@kernel
def score(
    embedded: Array,
    owners: Array,
    places: Array,
    heads: Array,
    first_query: int,
    columns: Array,
    limit: int,
    logits: Array,
) -> None:
    """Write each item's score under each query into `logits`, at `columns[query] + place`.

    A row's queries lie end to end in `heads`. Items at `limit` and beyond cannot be named.
    """
    for item in range(len(owners)):
        row, own = owners[item], embedded[item]
        for number in range(len(columns) if places[item] < limit else 0):
            query, total = heads[row, first_query + number * QUERY :], f32(0)
            for i in range(WIDTH):
                total += query[i] * own[i]
            logits[row, columns[number] + places[item]] = total * SCORE_SCALE + query[WIDTH]


@kernel
def score_backward(
    embedded: Array,
    owners: Array,
    places: Array,
    heads: Array,
    first_query: int,
    columns: Array,
    limit: int,
    of_logits: Array,
    of_heads: Array,
    of_embedded: Array,
) -> None:
    """Add to `of_heads` and to `of_embedded`. Illegal pairs have no gradient, and cost nothing."""
    for item in range(len(owners)):
        row, own, of_own = owners[item], embedded[item], of_embedded[item]
        for number in range(len(columns) if places[item] < limit else 0):
            given = of_logits[row, columns[number] + places[item]]
            if not abs(given) < NEGLIGIBLE:
                start, scaled = first_query + number * QUERY, given * SCORE_SCALE
                query, of_query = heads[row, start:], of_heads[row, start:]
                for i in range(WIDTH):
                    of_own[i] += scaled * query[i]
                for i in range(WIDTH):
                    of_query[i] += scaled * own[i]
                of_query[WIDTH] += given
