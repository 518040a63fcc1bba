"""Scores that do not depend on a player's own past. Higher is better in each.

A judge takes a task and a dict of policies, which is None for random play.
"""

import functools
import re
from statistics import fmean

import numpy as np
import pyspiel

import marl
from marl_envs.openspiel.tree import GameTree
from marl_envs.skirmish import BOTS

SEED = 1_000_000
"""No training run has it."""


def _chances(policies, observation):
    if policies is None:
        return observation["action_mask"] / observation["action_mask"].sum()
    return policies.get("main", next(iter(policies.values()))).probabilities(observation)


def _greedy_chances(policies, observation):
    chances = _chances(policies, observation)
    return chances if policies is None else np.eye(1, len(chances), chances.argmax())[0]


def _as_table(task, policies):
    tree, table = GameTree(task.make(), most_histories=1_000_000), {}
    for known, (_, observation) in tree.decisions.items():
        chances, legal = _chances(policies, observation), np.flatnonzero(observation["action_mask"])
        shares = chances[legal].astype(float)
        table[known] = list(zip(legal.tolist(), (shares / shares.sum()).tolist(), strict=True))
    return tree.game, table


def minus_exploitability(task, policies):
    """What OpenSpiel's best response gains, in the mean over the seats, negated."""
    game, table = _as_table(task, policies)
    return -pyspiel.nash_conv(game, table) / game.num_players()


def expected_return(task, policies):
    """Exact, for a game whose players share their reward."""
    game, table = _as_table(task, policies)

    def value(position):
        if position.is_terminal():
            return fmean(position.returns())
        is_chance = position.is_chance_node()
        odds = (
            position.chance_outcomes() if is_chance else table[position.information_state_string()]
        )
        return sum(chance * value(position.child(move)) for move, chance in odds)

    return value(game.new_initial_state())


def against_exact_play(task, policies):
    """The greedy player's return against its best response, in the mean over both seats.

    Perfect play gets 0: it wins from one seat what it loses from the other, or draws from both.
    """
    env = task.make()

    def value(position, seat, solved):
        if position.is_terminal():
            return position.returns()[seat]
        mover = position.current_player()
        if (key := (mover, str(position))) not in solved:
            if mover == seat:
                chances = _greedy_chances(policies, env.observation_at(position, seat))
                moves = np.flatnonzero(chances)
                solved[key] = sum(
                    chances[m] * value(position.child(m), seat, solved) for m in moves
                )
            else:
                moves = position.legal_actions()
                solved[key] = min(value(position.child(m), seat, solved) for m in moves)
        return solved[key]

    return fmean(value(env.game.new_initial_state(), seat, {}) for seat in (0, 1))


def _against(task, policies, make_bot, games, chances):
    """The share of the games won, with the seats taken in turn. A draw is a shared win."""
    env, rng, shares = task.make(), np.random.default_rng(SEED), []
    for number in range(games):
        position, bot = env.game.new_initial_state(), make_bot(env.game, number)
        seat = number % env.game.num_players()
        while not position.is_terminal():
            if position.is_chance_node():
                move = pyspiel.sample_action(position.chance_outcomes(), rng.random())[0]
            elif position.current_player() == seat:
                odds = np.cumsum(chances(policies, env.observation_at(position, seat)))
                move = odds.searchsorted(rng.random() * odds[-1], side="right")
            else:
                move = bot(position)
            position.apply_action(move)
        first = np.equal(position.returns(), max(position.returns()))
        shares.append(first[seat] / first.sum())
    return fmean(shares)


def against_mcts(playouts, games=100):
    """The greedy player's score against OpenSpiel's tree search with random playouts."""

    def make_bot(game, number):
        rollouts = pyspiel.RandomRolloutEvaluator(1, SEED + number)
        return pyspiel.MCTSBot(game, rollouts, 2.0, playouts, 100, True, SEED + number, False).step

    return functools.partial(_against, make_bot=make_bot, games=games, chances=_greedy_chances)


def against_pig_bots(task, policies):
    """Each bot rolls until its turn is worth 20 points, or wins."""
    goal, roll, stop = task.env_args["winscore"], 0, 1

    def hold_at_twenty(position):
        *scores, turn, mover = map(int, re.findall(r"\d+", str(position)))
        return stop if turn >= 20 or turn + scores[mover] >= goal else roll

    return _against(task, policies, lambda *_: hold_at_twenty, 600, _chances)


def _lives(task, policies, episodes, **options):
    policies = policies or {"random": marl.Random()}
    options = {"episodes": episodes, "seed": SEED, "env_args": task.env_args} | options
    return marl.evaluate(task.env, policies, num_envs=min(episodes, 50), **options).lives


def return_per_life(episodes, greedy=False):
    def judge(task, policies):
        return fmean(life["return"] for life in _lives(task, policies, episodes, greedy=greedy))

    return judge


def team_return(task, policies):
    return sum(life["return"] for life in _lives(task, policies, 500)) / 500


def win_rate(task, policies):
    """Of the one team that plays, against an enemy inside the env."""
    games = {"episodes": 256, "num_envs": 128, "seed": SEED}
    result = marl.evaluate(task.env, policies or "random", env_args=task.env_args, **games)
    (rate,) = result.win_rate.values()
    return rate


def cues_named(task, policies):
    """Of the lives that lasted until they were asked."""
    return fmean(x["return"] for x in _lives(task, policies, 20) if x["ended"] == "terminated")


def right_landmark(task, policies):
    """The share of episodes at whose end the listener is nearest the speaker's goal."""
    policies = policies or {"speaker": marl.Random(), "listener": marl.Random()}
    with marl.Sampler(task.env, policies, seed=SEED, num_envs=100) as sampler:
        batches = sampler.collect(50_000)
    speaker, listener = (batches[x][batches[x]["truncated"]] for x in ("speaker", "listener"))
    distances = np.linalg.norm(listener["next_obs"][:, 2:8].reshape(-1, 3, 2), axis=2)
    return float(np.mean(distances.argmin(axis=1) == speaker["obs"].argmax(axis=1)))


def against_skirmish_bots(task, policies):
    """The share of games won against the env's scripted bots, from both sides."""
    player, rates = (policies or {"main": marl.Random()})["main"], []
    for bot in BOTS.values():
        for own, other in (("red", "blue"), ("blue", "red")):
            sides = {own: player, other: marl.Scripted(bot)}
            rates.append(marl.evaluate(task.env, sides, episodes=24, seed=SEED).win_rate[own])
    return fmean(rates)


def battle_survivors(task, policies):
    """The player's share of the soldiers that are left, against random play, from both sides."""
    player, shares = (policies or {"main": marl.Random()})["main"], []
    for own, other in (("red", "blue"), ("blue", "red")):
        env = task.make()
        rng = np.random.default_rng(SEED)
        actor = marl.Player({own: player, other: marl.Random()}, seed=SEED, env=env)
        for _ in range(5):
            obs, _ = env.reset(seed=int(rng.integers(2**31)))
            actor.reset()
            while env.agents:
                obs, *_ = env.step(actor.act({agent: obs[agent] for agent in env.agents}))
            left = [env.unwrapped.env.get_num(army) for army in env.unwrapped.handles]
            shares.append(left[own == "blue"] / max(sum(left), 1))
    return fmean(shares)
