"""Holds a turn-based env's `rewards`, which marl learns from, to what its `last()` pays."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from marl.testing.findings import Oddity
from marl.worlds.faults import Fault
from marl.worlds.values import as_reward


@dataclass
class _Account:
    """One agent's entries in `rewards`, summed."""

    since_move: float = 0.0
    repeated: float = 0.0
    """Of those, what `step(None)` listed again."""
    since_birth: float = 0.0
    has_moved: bool = False


class RewardAudit:
    """Stands in for an AEC env during one episode, and compares the two before each step."""

    def __init__(self, env: Any, report: Callable[[Oddity], object]) -> None:
        self._env, self._report = env, report
        self._accounts: dict[Hashable, _Account] = {}
        self._of_last_move: dict[Hashable, float] = {}
        self._last_has_paid = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, action: Any) -> None:
        mover = self._env.agent_selection
        account = self._accounts.setdefault(mover, _Account())
        if account.has_moved:  # What it was paid before its first move reaches no row.
            self._compare(mover, account)
        account.since_move, account.repeated, account.has_moved = 0.0, 0.0, True
        self._env.step(action)
        paid = {agent: _number(reward) for agent, reward in self._env.rewards.items()}
        if action is None:
            del self._accounts[mover]
        else:
            self._of_last_move = paid
        self._accounts = {a: self._accounts.get(a) or _Account() for a in self._env.agents}
        for agent, account in self._accounts.items():
            reward = paid.get(agent, 0.0)
            if action is not None:
                account.since_move += reward
                account.since_birth += reward
            elif reward == self._of_last_move.get(agent):
                account.repeated += reward

    def _compare(self, agent: Hashable, account: _Account) -> None:
        try:
            last = _number(self._env.last(observe=False)[1])
        except Exception:  # marl itself never calls `last()`.
            return
        due = account.since_move
        self._last_has_paid |= last != 0
        if math.isnan(last + due) or _same(last, due):
            return
        # Here `last()` is the one at fault: it is never filled, never cleared, or filled twice.
        only_last = not self._last_has_paid or any(
            _same(last, total) for total in (account.since_birth, due + account.repeated)
        )
        message = f"Since its last move, env.rewards paid it {due:g}, but last() gives {last:g}."
        self._report(Oddity("wrong-last" if only_last else "rewards-disagree", agent, message))


def _number(reward: Any) -> float:
    """NaN for a bad reward, which is a finding of its own."""
    try:
        return as_reward(reward, None)
    except Fault:
        return math.nan


def _same(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-6)  # The env may add in float32.
