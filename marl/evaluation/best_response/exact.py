"""The exact best response, by backward induction over a game's positions."""

from collections import defaultdict
from typing import cast

import numpy as np
import torch

from marl.data.batch import Array
from marl.errors import SettingsError
from marl.evaluation.best_response.contest import Contest
from marl.evaluation.best_response.game_graph import Ending, GameGraph, NotSearchable, Turn
from marl.evaluation.best_response.result import TeamResult, won_and_drawn
from marl.kernels.choices import choice_probabilities
from marl.policies.policy import Policy
from marl.policies.scripted import Random, Scripted
from marl.sampling.actor_table import AnyPolicy
from marl.worlds import Spaces

_ROWS = 4096
_ASKED = 3
"""How often a script must give one answer, in every position, to count as deterministic."""
_TIE = 1e-9


def check_player(contest: Contest) -> None:
    """Raises NotSearchable unless each policy's chances follow from the position alone."""
    for policy in contest.player.values():
        if isinstance(policy, Policy):
            net, own_actor = policy.net, type(policy).make_actor is not Policy.make_actor
            remembers = policy.state_size or net.frames > 1
            known = not (
                own_actor or remembers or net.agent_id or net.previous_action or net.previous_reward
            )
        else:
            known = type(policy) is Random or (
                type(policy) is Scripted and not policy.makes_scripts
            )
        if not known:
            raise NotSearchable("the player may remember, or its chances cannot be read")


def exact_responses(graph: GameGraph, contest: Contest) -> dict[str, TeamResult]:
    chances = _player_chances(graph, contest)
    return {team: _response(graph, chances, team) for team in contest.layout.teams}


def _response(graph: GameGraph, chances: Array, team: str) -> TeamResult:
    """It takes the highest return, and of equal returns the most wins."""
    values = np.zeros((len(graph.positions), 3))
    own = np.zeros(len(values), np.bool_)
    for number, position in enumerate(graph.positions):
        if isinstance(position, Ending):
            values[number] = position.returns.get(team, 0.0), *won_and_drawn(position.scores, team)
        elif position is not None:
            own[number] = position.team == team
    for level in reversed(graph.levels):
        children = graph.children[level]
        after = values[children]
        returns = np.where(children >= 0, after[..., 0], -np.inf)
        tied = returns >= returns.max(axis=1, keepdims=True) - _TIE
        best = after[np.arange(len(level)), np.where(tied, after[..., 1], -1).argmax(axis=1)]
        expected = np.einsum("pm,pmv->pv", chances[level], after)
        values[level] = np.where(own[level, None], best, expected)
    mean, won, drawn = values[graph.levels[0][0]].tolist()
    return TeamResult(mean, (mean, mean), won, (won, won), drawn, 0)


def _player_chances(graph: GameGraph, contest: Contest) -> Array:
    """[positions, moves]"""
    served: dict[tuple[str, Spaces], list[int]] = defaultdict(list)
    for number, turn in enumerate(graph.positions):
        if isinstance(turn, Turn):
            name = contest.policy_name(turn.agent, turn.team, turn.spaces)
            served[name, turn.spaces].append(number)
    chances = np.zeros(graph.children.shape)
    for (name, spaces), numbers in served.items():
        width = spaces.action.mask_width
        for part in (numbers[start : start + _ROWS] for start in range(0, len(numbers), _ROWS)):
            turns = [cast(Turn, graph.positions[number]) for number in part]
            legal = graph.children[part, :width] >= 0
            chances[part, :width] = _chances(contest.player[name], turns, legal, contest.greedy)
    return chances


@torch.no_grad()
def _chances(policy: AnyPolicy, turns: list[Turn], legal: Array, greedy: bool) -> Array:
    if isinstance(policy, Scripted):
        return np.eye(legal.shape[1])[_script_moves(policy, turns, legal)]
    if not isinstance(policy, Policy):
        return cast(Array, legal / legal.sum(axis=1, keepdims=True))
    obs, infos = np.concatenate([turn.obs for turn in turns]), [turn.info for turn in turns]
    columns = policy.layout.at_birth(obs, infos) | {"mask": legal}
    logits = np.ascontiguousarray(policy(columns, value=False).logits.cpu().numpy())
    epsilon = np.full(len(turns), 0.0 if greedy else policy.evaluation_epsilon)
    return choice_probabilities(logits, legal, greedy or policy.always_greedy, epsilon)


def _script_moves(script: Scripted, turns: list[Turn], legal: Array) -> Array:
    spaces, moves = turns[0].spaces, np.zeros((_ASKED, len(turns)), np.int64)
    for asked in range(_ASKED):
        # In a new order each time, so that a script that keeps state gives itself away.
        order = np.random.default_rng(asked).permutation(len(turns))
        chosen = [
            script.act(spaces.obs.unpack(turns[i].obs, 0), dict(turns[i].info)) for i in order
        ]
        try:
            moves[asked, order] = spaces.action.from_env(chosen)
        except ValueError as error:
            raise SettingsError(f"an action of the player's script {error}") from None
        if (moves[asked] != moves[0]).any():
            raise NotSearchable("the player's script does not always answer a position alike")
    if not legal[np.arange(len(turns)), moves[0]].all():
        raise NotSearchable("the player's script makes moves that the mask forbids")
    return cast(Array, moves[0])
