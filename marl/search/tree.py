"""Gumbel search (Danihelka et al., 2022), over many trees at once.

The root samples moves without replacement and halves them in rounds. Other nodes visit their moves
in proportion to an improved policy, `softmax(logits + sigma(q))`. Three things are added:

- A value has one entry per player, and each node maximises its own mover's. So players may move
  twice, and there may be more than two.
- A node is *solved* if all its moves are, or if a solved move reaches the game's declared bound. It
  is never visited again, so every simulation adds one node, and a proven result is not averaged
  with estimates.
- `sigma` measures q against the game's range of results, not the node's. Where all moves are
  equally good, the node's own range would magnify the network's noise.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from marl.data.batch import Array
from marl.errors import SettingsError
from marl.search.simulators import Simulator
from marl.search.turns import Positions
from marl_envs.compiled import kernel

Evaluate = Callable[[Positions], tuple[Array, Array]]
"""Logits [positions, moves], and the return that each mover can still expect."""

_VISIT_OFFSET = 50.0
"""sigma(q) = (_VISIT_OFFSET + the most visits of a move) * value_scale * q / range of results."""
_MOST_CANDIDATES = 32
_CERTAIN = 1e4
"""In logits: more than any prior."""
_MOST_EDGES = 2**23
"""Of the trees that are grown together, which bounds their memory."""

_NODE = np.dtype(
    [(name, np.int32) for name in ("parent", "mover", "edges", "visits", "solved")], align=True
)
_EDGE = np.dtype(
    [("move", np.int32), ("child", np.int32), ("logit", np.float32), ("prior", np.float32)]
)
"""A legal move. `child` is 0 until the move has been tried."""
_REWARD, _EARNED, _ESTIMATE, _VALUE = range(4)
"""A node's last reward, its rewards since the root, and its later return by network and search."""
_LOWEST, _HIGHEST = range(2)
"""The bounds of a player's return from the root on."""


class Found(NamedTuple):
    """What the search concluded, a row per root."""

    move: Array
    policy: Array
    """[roots, moves]: the improved policy."""
    q: Array
    """[roots, moves]: the mover's return after each legal move."""
    onward: Array
    """[roots, moves]: the next mover's return after each move that was tried."""
    link: Array
    """[roots, moves]: how q changes with `onward`. 0 where that is unknown or the game ends."""


def search(
    simulator: Simulator,
    roots: Any,
    evaluate: Evaluate,
    simulations: int,
    value_scale: float,
    noise: Array,
) -> Found:
    """Search from each root. `noise` is [roots, moves]: Gumbel samples, or zeros for best play."""
    chunk = max(_MOST_EDGES // ((simulations + 1) * noise.shape[1]), 1)
    chunks = (slice(at, at + chunk) for at in range(0, len(roots), chunk))
    parts = [
        _grow(simulator, roots[own], evaluate, simulations, value_scale, noise[own])
        for own in chunks
    ]
    return Found(*map(np.concatenate, zip(*parts, strict=True)))


def _grow(
    simulator: Simulator,
    roots: Any,
    evaluate: Evaluate,
    simulations: int,
    value_scale: float,
    noise: Array,
) -> Found:
    (count, width), size, payoffs = noise.shape, simulations + 1, simulator.payoffs
    nodes, edges = np.empty((count, size), _NODE), np.empty((count, size, width), _EDGE)
    values = np.empty((count, size, 4, len(payoffs.slope)), np.float32)
    tree: Any = (nodes, edges, values)
    scale = value_scale / payoffs.spread
    candidates, scores = np.zeros((count, width), np.bool_), np.zeros(width)
    trees, parents, moves = np.arange(count), np.full(count, -1), np.zeros(count, np.int64)
    positions = simulator.begin(roots, size)
    if not (positions.mask.shape == noise.shape and positions.mask.any(axis=1).all()):
        raise SettingsError("a search must start from a position that has a legal move")
    lowest, highest = payoffs.bounds
    bounds, span = _bounds_from_roots(payoffs.bounds, positions.reward), highest - lowest
    game: Any = (payoffs.slope, payoffs.offset, bounds, span)
    for node in range(size):
        if node:
            count = _descend(  # type: ignore[call-arg]
                *tree, noise, candidates, node, simulations, scale, scores, trees, parents, moves
            )
            if not count:
                break
            positions = simulator.expand(trees[:count], parents[:count], moves[:count], node)
        logits, estimates = evaluate(positions)
        leaves: Any = (positions.mover, positions.reward, positions.mask, logits, estimates)
        _attach(*tree, trees[:count], parents, node, *leaves, *game)  # type: ignore[call-arg]
    rounding = 1e-4 * max(-lowest, highest)
    if (bounds[:, _HIGHEST] - bounds[:, _LOWEST] < span - rounding).any():
        raise SettingsError(f"the game paid a return outside its return_bounds {payoffs.bounds}")
    found = Found(moves, *np.zeros((4, *noise.shape), np.float32))
    _conclude(  # type: ignore[call-arg]
        *tree, noise, candidates, scale, payoffs.slope, bounds, scores, *found
    )
    return found


def _bounds_from_roots(declared: tuple[float, float], paid: Array) -> Array:
    """[roots, 2, players]. Infinite where it is not known what the game has paid so far."""
    bounds = np.array(declared)[:, None] - paid[:, None]
    return np.where(np.isnan(bounds), [[-np.inf], [np.inf]], bounds).astype(np.float32)


# The kernels allocate nothing. Without reference counts (`_nrt`), they run twice as fast.


@kernel(_nrt=False, fastmath={"afn", "contract", "arcp"}, error_model="numpy")
def _completed(nodes: Any, edges: Any, values: Any, node: Any, q: Any) -> float:
    """Fill in each move's q, and return sigma's factor. Untried moves get a blend of the rest."""
    mover, count = nodes[node].mover, nodes[node].edges
    visits, most, weight, weighted = 0, 0, 1e-30, 0.0
    for index in range(count):
        edge = edges[node, index]
        if edge.child:
            q[index] = values[edge.child, _REWARD, mover] + values[edge.child, _VALUE, mover]
            most = max(most, nodes[edge.child].visits)
            if not nodes[edge.child].solved:
                visits += nodes[edge.child].visits
                weight += edge.prior
                weighted += edge.prior * q[index]
    blend = (values[node, _ESTIMATE, mover] + visits * weighted / weight) / (1 + visits)
    for index in range(count):
        if not edges[node, index].child:
            q[index] = blend
    return float(_VISIT_OFFSET + most)


@kernel(_nrt=False, inline="always")
def _is_open(nodes: Any, child: int) -> bool:
    return child == 0 or not nodes[child].solved


@kernel(_nrt=False, fastmath={"afn", "contract", "arcp"}, error_model="numpy")
def _inner_choice(nodes: Any, edges: Any, values: Any, node: int, scale: float, q: Any) -> int:
    """The open move whose share of the visits lags the improved policy most."""
    sigma, count = scale * _completed(nodes, edges, values, node, q), nodes[node].edges
    top, chosen, visits = -np.inf, 0, 0
    for index in range(count):
        edge = edges[node, index]
        if _is_open(nodes, edge.child):
            q[index] = edge.logit + sigma * q[index]
            visits += nodes[edge.child].visits if edge.child else 0
            if q[index] > top:
                top, chosen = q[index], index
    if not visits:
        return chosen
    total = 0.0
    for index in range(count):
        if _is_open(nodes, edges[node, index].child):
            q[index] = np.exp(np.float32(q[index] - top))
            total += q[index]
    top = -np.inf
    for index in range(count):
        child = edges[node, index].child
        if _is_open(nodes, child):
            lag = q[index] / total - (nodes[child].visits if child else 0) / (1 + visits)
            if lag > top:
                top, chosen = lag, index
    return chosen


@kernel(_nrt=False, error_model="numpy")
def _root_choice(
    nodes: Any, edges: Any, scores: Any, candidates: Any, simulation: int, simulations: int
) -> int:
    """Sequential halving: the least visited of the moves that are still in the running."""
    count = nodes[0].edges
    first = min(count, max(simulations // 4, 2), _MOST_CANDIDATES)
    rounds = 1
    while 1 << rounds < first:
        rounds += 1
    wanted = -(-first >> ((simulation - 1) * rounds // simulations))
    while True:
        held, weakest, reserve, chosen, fewest = 0, -1, -1, -1, 0
        for index in range(count):
            child = edges[0, index].child
            if not _is_open(nodes, child):
                candidates[index] = False
            elif not candidates[index]:
                if reserve < 0 or scores[index] > scores[reserve]:
                    reserve = index
            else:
                held += 1
                if weakest < 0 or scores[index] < scores[weakest]:
                    weakest = index
                visits = nodes[child].visits if child else 0
                tied = visits == fewest and scores[index] > scores[chosen]
                if chosen < 0 or visits < fewest or tied:
                    chosen, fewest = index, visits
        if held > wanted:
            candidates[weakest] = False
        elif held < wanted and reserve >= 0:
            candidates[reserve] = True
        else:
            return chosen


@kernel(_nrt=False)
def _descend(
    all_nodes: Any,
    all_edges: Any,
    all_values: Any,
    noise: Any,
    candidates: Any,
    new_node: int,
    simulations: int,
    scale: float,
    scores: Any,
    trees: Any,
    parents: Any,
    moves: Any,
) -> int:
    """List an untried move for each tree that is not solved, and return how many there are."""
    listed = 0
    for tree in range(len(all_nodes)):
        nodes, edges, values = all_nodes[tree], all_edges[tree], all_values[tree]
        if nodes[0].solved:
            continue
        sigma = scale * _completed(nodes, edges, values, np.int64(0), scores)
        for index in range(nodes[0].edges):
            edge = edges[0, index]
            scores[index] = noise[tree, edge.move] + edge.logit + sigma * scores[index]
        node: Any = 0
        index = _root_choice(nodes, edges, scores, candidates[tree], new_node, simulations)
        while edges[node, index].child:
            node = np.int64(edges[node, index].child)
            index = _inner_choice(nodes, edges, values, node, scale, scores)
        edges[node, index].child = new_node
        trees[listed], parents[listed], moves[listed] = tree, node, edges[node, index].move
        listed += 1
    return listed


@kernel(_nrt=False, error_model="numpy")
def _back_up(nodes: Any, edges: Any, values: Any, node: int, bounds: Any) -> None:
    """A node's value is the mean over its open lines, unless a solved move is better."""
    mover, players = nodes[node].mover, values.shape[2]
    for player in range(players):
        values[node, _VALUE, player] = values[node, _ESTIMATE, player]
    visits, any_open, proven, proven_q = 1, False, 0, -np.inf
    for index in range(nodes[node].edges):
        child = edges[node, index].child
        if child and nodes[child].solved:
            q = values[child, _REWARD, mover] + values[child, _VALUE, mover]
            if q > proven_q:
                proven, proven_q = child, q
            continue
        any_open = True
        if child:
            visits += nodes[child].visits
            for player in range(players):
                q = values[child, _REWARD, player] + values[child, _VALUE, player]
                values[node, _VALUE, player] += nodes[child].visits * q
    nodes[node].visits += 1
    best = bounds[_HIGHEST, mover] - values[node, _EARNED, mover]
    nodes[node].solved = not any_open or proven_q >= best
    certain = nodes[node].solved or proven_q > values[node, _VALUE, mover] / visits
    for player in range(players):
        if certain:
            exact = values[proven, _REWARD, player] + values[proven, _VALUE, player]
            values[node, _VALUE, player] = exact
        else:
            values[node, _VALUE, player] /= visits


@kernel(_nrt=False, fastmath={"afn"})
def _attach(
    all_nodes: Any,
    all_edges: Any,
    all_values: Any,
    trees: Any,
    parents: Any,
    node: int,
    movers: Any,
    rewards: Any,
    masks: Any,
    logits: Any,
    estimates: Any,
    slope: Any,
    offset: Any,
    all_bounds: Any,
    span: float,
) -> None:
    """Write a new node into each of these trees, and update the nodes above it."""
    for row in range(len(trees)):
        tree, mover, count, top = trees[row], movers[row], 0, np.float32(-np.inf)
        nodes, edges, values = all_nodes[tree], all_edges[tree], all_values[tree]
        for move in range(masks.shape[1] if mover >= 0 else 0):
            if masks[row, move]:
                edge = edges[node, count]
                edge.move, edge.child, edge.logit = move, 0, logits[row, move]
                count, top = count + 1, max(top, edge.logit)
        for index in range(count):
            edge = edges[node, index]
            edge.logit = max(edge.logit - top, -30)
            edge.prior = np.exp(edge.logit)
        new = nodes[node]
        new.parent, new.mover, new.edges = parents[row], mover, count
        new.visits, new.solved = 1, mover < 0
        above, bounds = parents[row], all_bounds[tree]
        for player in range(values.shape[2]):
            earned = values[above, _EARNED, player] + rewards[row, player] if node else 0.0
            values[node, _REWARD, player] = rewards[row, player]
            values[node, _EARNED, player] = earned
            if mover < 0:
                # No two returns are more than `span` apart, whatever was paid before the root.
                bounds[_LOWEST, player] = max(bounds[_LOWEST, player], earned - span)
                bounds[_HIGHEST, player] = min(bounds[_HIGHEST, player], earned + span)
        earned = values[node, _EARNED, mover]
        estimate = max(estimates[row], bounds[_LOWEST, mover] - earned)
        estimate = min(estimate, bounds[_HIGHEST, mover] - earned)
        for player in range(values.shape[2]):
            later = offset[mover, player] + slope[mover, player] * estimate if mover >= 0 else 0.0
            values[node, _ESTIMATE, player] = values[node, _VALUE, player] = later
        while above >= 0:
            _back_up(nodes, edges, values, above, bounds)
            above = np.int64(nodes[above].parent)


@kernel(_nrt=False)
def _conclude(
    all_nodes: Any,
    all_edges: Any,
    all_values: Any,
    noise: Any,
    candidates: Any,
    scale: float,
    slope: Any,
    bounds: Any,
    scores: Any,
    moves: Any,
    policy: Any,
    all_q: Any,
    onward: Any,
    link: Any,
) -> None:
    for tree in range(len(all_nodes)):
        nodes, edges, values = all_nodes[tree], all_edges[tree], all_values[tree]
        sigma, count = scale * _completed(nodes, edges, values, np.int64(0), scores), nodes[0].edges
        secured, worst = values[0, _VALUE, nodes[0].mover], bounds[tree, _LOWEST, nodes[0].mover]
        top, top_noisy = -np.inf, -np.inf
        for index in range(count):
            edge, q = edges[0, index], scores[index]
            all_q[tree, edge.move], next_mover = q, nodes[edge.child].mover
            if edge.child and next_mover >= 0:
                onward[tree, edge.move] = values[edge.child, _VALUE, next_mover]
                link[tree, edge.move] = slope[next_mover, nodes[0].mover]
            proven = not _is_open(nodes, edge.child)
            scores[index] = edge.logit + sigma * q
            if nodes[0].solved:
                scores[index] -= _CERTAIN * (not proven or q < secured)
            elif proven and q <= worst:
                scores[index] -= _CERTAIN
            top = max(top, scores[index])
            noisy = scores[index] + noise[tree, edge.move]
            if proven and q <= worst:  # Hold out where the loss took longest to prove.
                noisy += nodes[edge.child].visits
            if not proven and not candidates[tree, index]:
                noisy -= _CERTAIN / 2
            if noisy > top_noisy:
                top_noisy, moves[tree] = noisy, edge.move
        total = 0.0
        for index in range(count):
            scores[index] = np.exp(scores[index] - top)
            total += scores[index]
        for index in range(count):
            policy[tree, edges[0, index].move] = scores[index] / total
