"""`marl.Search`: a trained policy that looks ahead before it moves."""

import warnings
from typing import Annotated, Any

import numpy as np

from marl.data.batch import Array
from marl.data.observations import Observations
from marl.errors import EnvError, SettingsError
from marl.policies.actor import Actor
from marl.policies.policy import Policy
from marl.sampling.threads import torch_threads
from marl.search import tree
from marl.search.evaluators import CompiledEvaluator, Evaluator
from marl.search.simulators import Simulator, simulator_for_env, simulator_for_source
from marl.search.turns import has_ended
from marl.settings.base import Bounds, convert

Simulations = Annotated[int, Bounds(1, 2**20)]


class Search(Actor):
    """Plays turn-based games that declare perfect information, by Gumbel tree search.

    `policy` judges every player's positions, with its value or its Q-values. Give the search
    wherever a policy is taken, or call `act` in your own loop.
    """

    needs_history = True
    checked = False
    _value_scale = 1.0
    _prior_weight = 0.5
    """A trained policy is surer than it should be, and would keep the search from refuting it."""

    def __init__(self, policy: Policy, simulations: int = 200) -> None:
        if not isinstance(policy, Policy):
            hint = "; pick one out of the dict" if isinstance(policy, dict) else ""
            raise SettingsError(f"Search takes a marl.Policy, not {policy!r:.100}{hint}")
        if not policy.spaces.action.discrete:
            raise SettingsError(f"Search needs Discrete actions, not {policy.action_space}")
        if policy.net.targets:
            raise SettingsError(
                "Search and AlphaZero take their moves from the env's mask alone, so they cannot "
                "use Net(targets=...); leave it out, or use PPO or KLENT"
            )
        if has_memory(policy):
            warnings.warn(
                "the policy reads its past (a memory, frames, or its previous action or reward), "
                "but a search shows it each position as the first of a life",
                stacklevel=2,
            )
        self.policy, self.spaces = policy, policy.spaces
        self.simulations: int = convert("simulations", simulations, Simulations)

    def __repr__(self) -> str:
        return f"Search(simulations={self.simulations})"

    def act(self, env: Any, *, mask: Any = None) -> int | None:
        """The best move for the agent whose turn it is. The AEC env is left as it was.

        An agent that has ended gets None, which is what `env.step` takes for it.
        """
        if hasattr(env, "agent_iter") and not getattr(env, "agents", None):
            raise SettingsError("no game is under way; call env.reset() before search.act(env)")
        simulator = simulator_for_env(env, mask)
        if has_ended(env, env.agent_selection):
            return None
        level = np.zeros((1, self.policy.spaces.action.mask_width))
        with torch_threads(1):
            found = self._run(simulator, simulator.root_of(env), level)
        move: int = self.policy.spaces.action.to_env(found.move)[0]
        return move

    def decide(
        self, seen: Observations, rng: np.random.Generator, greedy: bool
    ) -> dict[str, Array]:
        return {"action": self._search(seen, rng, greedy).move}

    def _search(self, seen: Observations, rng: np.random.Generator, greedy: bool) -> tree.Found:
        history, world = seen.history, seen.world
        if history is None:
            raise SettingsError(
                "a Search needs the game itself; call search.act(env) for its moves"
            )
        simulator = simulator_for_source(history.source)
        roots = simulator.replay(history.seeds[world], history.moves[world], history.lengths[world])
        rebuilt = simulator.begin(roots, 1)
        if (rebuilt.mover < 0).any() or not (
            seen.obs.dtype.hasobject or (rebuilt.obs == seen.obs).all()
        ):
            raise EnvError(
                f"search cannot play {history.source.name}: its seed and moves did not lead to "
                "the same position again. It has chance in it, or was changed with call_envs"
            )
        shape = len(seen), seen.spaces.action.mask_width
        return self._run(simulator, roots, np.zeros(shape) if greedy else rng.gumbel(size=shape))

    def _run(self, simulator: Simulator, roots: Any, noise: Array) -> tree.Found:
        if simulator.spaces != self.policy.spaces:
            raise SettingsError(
                f"the policy of the Search has {self.policy.spaces}, but the env {simulator.spaces}"
            )
        kind = CompiledEvaluator if CompiledEvaluator.takes(self.policy) else Evaluator
        evaluate = kind(self.policy, simulator.payoffs.spread, self._prior_weight)
        return tree.search(simulator, roots, evaluate, self.simulations, self._value_scale, noise)


def has_memory(policy: Policy) -> bool:
    return any(extra.name != "info_values" for extra in policy.layout.extras)
