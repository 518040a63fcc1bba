"""Evolution by birth and death: no gradient, no reward, and a network for each life."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from marl.algorithms.common.learner import Learner, LearnerContext
from marl.algorithms.evolution.population import Population, random_genomes
from marl.algorithms.evolution.settings import Evolution
from marl.data.batch import Array
from marl.data.observations import Observations
from marl.errors import SettingsError
from marl.kernels import dense
from marl.policies.distribution import full_mask, sample_actions
from marl.policies.inputs import Columns, mask_of
from marl.policies.network_actors import NetworkActor
from marl.policies.policy import Policy
from marl.policies.standard_network import StandardNetwork
from marl.policies.store import PolicyStore
from marl.sampling.rollout_loop import Rollout

_CANDIDATES, _SITUATIONS, _SCALING_ROWS = 32, 128, 1024


class EvolvedPolicy(Policy):
    """One life's network. It always takes its best action, so that its weights say all."""

    unevolved: Array | None = None
    """The random genome that it was made with. While it has that, each founder gets its own."""

    def randomise(self, seed: int) -> None:
        self.genome = random_genomes(1, len(self.genome), np.random.default_rng(seed))[0]
        self.unevolved = self.genome

    @property
    def always_greedy(self) -> bool:
        return True

    @property
    def standard(self) -> StandardNetwork:
        network = self.network
        if not isinstance(network, StandardNetwork) or network.memory or network.encoder.parts:
            raise SettingsError(
                "Evolution runs small feed-forward networks on flat inputs, so it takes no "
                "recurrent net, own network or encoder, image or Sequence; for memory use "
                f"Net(frames=...). The observations are {self.observation_space}"
            )
        return network

    @property
    def genome(self) -> Array:
        """Each layer's bias, then its weights as [inputs, outputs]."""
        layers = self.standard.actor.linears
        parts = [part.flatten() for layer in layers for part in (layer.bias, layer.weight.T)]
        return torch.cat(parts).detach().cpu().numpy()

    @genome.setter
    def genome(self, genome: Array) -> None:
        with torch.no_grad():
            for layer in self.standard.actor.linears:
                for part in (layer.bias, layer.weight.T):
                    own, genome = np.split(genome, [part.numel()])
                    part.copy_(torch.tensor(own).reshape(part.shape))

    def scaled_inputs(self, columns: Columns) -> Array:
        """What the first layer reads. All lives share this scaling."""
        encoder = self.standard.encoder
        flat = encoder.flat_parts.flatten(*self.layout.split_columns(columns))
        if not encoder.normaliser.active:
            return flat
        return dense.standardise(flat, encoder.normaliser.scaling.cpu().numpy())

    def best_actions(
        self, outputs: Array, mask: Array | None, rng: np.random.Generator
    ) -> dict[str, Array]:
        """From the last layer's outputs, as `forward` and a greedy actor would choose them."""
        codec, log_std = self.spaces.action, None
        if codec.reals:
            outputs, log_std = outputs * self._radius + self._centre, np.zeros(codec.reals)
        return sample_actions(codec, outputs, log_std, mask, np.zeros(len(outputs)), True, rng)


class PopulationActor(NetworkActor):
    """Runs the networks of all the living in one compiled call."""

    follows_lives = True
    policy: EvolvedPolicy

    def __init__(self, policy: EvolvedPolicy, algo: Evolution) -> None:
        super().__init__(policy)
        layers = policy.standard.actor
        self.population = Population(layers.widths, layers.relu, algo.mutation, algo.migration)
        self.shown = np.zeros(0, np.float32)
        """The genome that the policy had when we last looked."""

    def load(self, controller: int, policy: Any) -> None:
        """Weights that someone else put into the policy found a new population."""
        genome, unevolved = self.policy.genome, self.policy.unevolved
        if not np.array_equal(genome, self.shown):
            origin = None if unevolved is not None and (genome == unevolved).all() else genome
            self.population.restart(origin, np.random.default_rng(genome.view(np.uint32)))
            self.shown = genome

    def begin_lives(
        self, seats: Array, worlds: Array, parents: Array, ticks: Array, rng: np.random.Generator
    ) -> None:
        self.population.begin(seats, worlds, parents, ticks, rng)

    def end_lives(self, seats: Array, worlds: Array, last: Array, terminated: Array) -> None:
        self.population.end(seats, worlds, last, terminated)

    def decide(
        self, seen: Observations, rng: np.random.Generator, greedy: bool
    ) -> dict[str, Array]:
        policy, columns = self.policy, self.inputs(seen)
        outputs = self.population.outputs(policy.scaled_inputs(columns), seen.seats)
        decided = policy.best_actions(outputs, seen.mask, rng)
        policy.layout.remember(seen, columns | decided)
        return decided


class Census(Learner[Evolution]):
    """Changes no life's network. It puts the most typical in the policy, and keeps ancestors."""

    policy: EvolvedPolicy

    def __init__(self, context: LearnerContext) -> None:
        super().__init__(context)
        assert isinstance(context.actor, PopulationActor)
        self._actor, self._population = context.actor, context.actor.population
        self._folder = context.folder
        if self.algo.ancestors_every and not self._folder and not self.comm.rank:
            raise SettingsError("ancestors_every needs a folder to keep them in: give out=...")
        self._next_sample = self.algo.ancestors_every or 0
        if self._next_sample:  # The founders. On a resume, there is nobody yet.
            self._keep_ancestors()

    def update(self, rollout: Rollout) -> dict[str, float]:
        batch, every = rollout.batch, self.algo.ancestors_every
        rows = batch[self.rng.permutation(len(batch))[:_SCALING_ROWS]]
        candidates = self._population.sample(_CANDIDATES, self.rng)
        if every and self.steps >= self._next_sample:
            self._keep_ancestors()
            self._next_sample = (self.steps // every + 1) * every
        self.observe_inputs(rows)
        own = None
        if len(rows) and len(candidates):
            own = self._most_typical(candidates, rows[:_SITUATIONS])
        # Each rank evolves its own worlds. The first that has any lives speaks for all.
        found = next((each for each in self.comm.gather(own) if each is not None), None)
        if found is None:
            return {}
        self.policy.genome = self._actor.shown = found[0]
        return found[1]

    def _most_typical(self, genomes: Array, rows: Any) -> tuple[Array, dict[str, float]]:
        """The one whose actions in these situations differ least from the others', and metrics."""
        policy, count = self.policy, len(genomes)
        outputs = self._population.outputs_of(genomes, policy.scaled_inputs(rows))
        mask = np.tile(full_mask(mask_of(rows), len(rows), policy.spaces.action), (count, 1))
        chosen = policy.best_actions(outputs.reshape(len(mask), -1), mask, self.rng)["action"]
        actions, choices = chosen.reshape(count, len(rows), -1), len(policy.spaces.action.sizes)
        gaps = np.abs(actions[:, None] - actions[None]).astype(np.float32)
        gaps[..., :choices] = gaps[..., :choices] > 0
        differences = gaps.mean(axis=(1, 2, 3))
        metrics = {"diversity": float(differences.mean())}
        if len(generations := self._population.generations):
            metrics["generation"] = float(generations.mean())
        return genomes[differences.argmin()], metrics

    def _keep_ancestors(self) -> None:
        if self._folder is None:
            return
        store, ancestor = PolicyStore(self._folder() / "ancestors"), self.policy.frozen()
        # Its own stream, so that keeping ancestors changes nothing else.
        rng = np.random.default_rng(self.steps)
        for number, genome in enumerate(self._population.sample(self.algo.ancestors, rng), 1):
            name = f"{self.name}@{self.steps}" + (f".{number}" if number > 1 else "")
            if name in store:  # It is from a stretch of the run that a resume has undone.
                del store[name]
            ancestor.genome = genome
            store.add(name, ancestor)

    def state_dict(self) -> dict[str, Any]:
        return {
            "population": self._population.state_dict(),
            "next_sample": self._next_sample,
            # By these two the actor tells that a league has reset the policy, and to what.
            "shown": self._actor.shown,
            "unevolved": self.policy.unevolved,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._population.load_state_dict(state["population"])
        self._next_sample = state["next_sample"]
        if state["shown"] is not None:
            self._actor.shown = state["shown"]
        self.policy.unevolved = state["unevolved"]

    def forget_open_rows(self) -> None:
        self._population.abandon()
