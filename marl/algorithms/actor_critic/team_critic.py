"""A critic of the whole team, however many members it has just now."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from marl.algorithms.common.central_critic import MemberEncoders, new_inputs
from marl.algorithms.common.learner import Learner
from marl.algorithms.common.losses import advantages, squared_error
from marl.algorithms.common.prepared import FlatInputs, PreparedMLP
from marl.algorithms.common.step import GradientStep, microbatches
from marl.data.batch import Array
from marl.data.team_records import TeamRecords
from marl.kernels.gate import set_fused
from marl.policies.mlp import MLP
from marl.policies.normaliser import AllReduce, InputNormaliser, PopArt
from marl.policies.policy import Policy, seeded_build
from marl.policies.serialization import set_weights, weights_of
from marl.policies.set_encoders import pool
from marl.policies.tensors import tensor
from marl.sampling.rollout_loop import Rollout
from marl.worlds.spaces import Spaces


class TeamCritic(MemberEncoders):
    """Encodes each member by its spaces, pools them with the head count, and adds the state."""

    def __init__(self, policy: Policy, state_width: int) -> None:
        super().__init__(policy)
        self.state_normaliser = InputNormaliser(np.ones(state_width, np.bool_))
        widths = (2 * self.width + 1 + state_width, *policy.net.hidden, 1)
        self.head = MLP(widths, policy.net.activation, 0.0)
        self.value_normaliser = PopArt()

    def on(self, records: TeamRecords, step: GradientStep | None) -> Callable[[Array], Tensor]:
        """For one update: a function that gives the normalised values of chosen records."""
        device, kinds = self.value_normaliser.count.device, records.members
        flat = [FlatInputs.of(self.parts_for(kind.spaces)[0], [kind.obs], ()) for kind in kinds]
        embeddings = [self.parts_for(kind.spaces)[1] for kind in kinds]
        prepared = PreparedMLP.of([*embeddings, self.head], step) if all(flat) else None

        def embed(kind: int, rows: Array) -> Tensor:
            if prepared and (inputs := flat[kind]):
                return prepared[kind](inputs.take(rows))
            encoder, embedding = self.parts_for(kinds[kind].spaces)
            embedded: Tensor = embedding(encoder.encode(kinds[kind].obs.take(rows, axis=0)))
            return embedded

        def values(chosen: Array) -> Tensor:
            picked = [members.rows_of(chosen) for members in kinds]
            embedded = [embed(kind, rows) for kind, (rows, _) in enumerate(picked)]
            embedded = embedded or [torch.zeros(0, self.width, device=device)]
            owners = np.concatenate([np.zeros(0, np.int64), *(owners for _, owners in picked)])
            joined = embedded[0] if len(embedded) == 1 else torch.cat(embedded)
            features = pool(joined, tensor(owners, device), len(chosen), self.head.fused)
            if self.state_normaliser.active and records.state is not None:
                state = self.state_normaliser.forward(tensor(records.state[chosen], device))
                features = torch.cat([features, state], dim=1)
            return prepared[-1](features, squeeze=True) if prepared else self.head(features)[:, 0]

        return values


class TeamLearner:
    """Trains a TeamCritic, and gives each row the team's advantage at the tick of its decision."""

    def __init__(
        self, learner: Learner[Any], new_step: Callable[[nn.Module], GradientStep], seed: int
    ) -> None:
        self._learner, self._new_step, self._policy = learner, new_step, learner.policy
        self._algo, self._comm, self._seed = learner.algo, learner.comm, seed
        self._critic: TeamCritic | None = None
        self.forget_open_rows()

    def forget_open_rows(self) -> None:
        self._awaited = np.zeros((3, 0))
        """Number, advantage and value of the past records whose rows have not closed yet."""

    def _fit_to(self, descriptions: list[Any], state_width: int) -> TeamCritic:
        """Make the critic, or extend it for members with new spaces."""
        policy, fresh = self._policy, self._critic is None
        if self._critic is None:
            self._critic = seeded_build(lambda: TeamCritic(policy, state_width), self._seed)
        for spaces in map(Spaces.from_description, descriptions):
            self._critic.add_members(spaces, self._seed + 1)
        set_fused(self._critic.to(policy.device), policy.fused)
        if fresh:
            self._step = self._new_step(self._critic)
        self._step.track_parameters()
        return self._critic

    def update(
        self, rollout: Rollout, epochs: int, minibatches: int, lr: float
    ) -> tuple[Array, Array]:
        """Returns the advantage and the value of each row."""
        records, algo, all_reduce = rollout.team, self._algo, self._comm.all_reduce_sum
        assert records is not None
        critic = self._critic
        descriptions, state_width = new_inputs(records, critic.known if critic else (), self._comm)
        critic = self._fit_to(descriptions, state_width) if descriptions else critic
        if critic is None:
            return np.zeros(0), np.zeros(0)
        self._observe_inputs(critic, records, all_reduce)

        closed = np.flatnonzero(records.next >= 0)
        ends = records.terminated[closed]
        critic.value_normaliser.guess(records.reward[closed], ends, algo.gamma, all_reduce)
        every, sizes = np.arange(len(records.next)), 1 + records.head_counts()
        value, values_of = np.zeros(len(every)), critic.on(records, self._step)
        with torch.no_grad():
            for part in microbatches(sizes, algo.microbatch_size or 4096):
                value[part] = values_of(every[part]).cpu().numpy()
        centre, spread = critic.value_normaliser.units()
        value = centre + spread * value
        advantage = advantages(
            records.reward, value, records.next, records.terminated, algo.gamma, algo.gae_lambda
        )
        critic.head.rescale(
            *critic.value_normaliser.observe((advantage + value)[closed], all_reduce)
        )
        centre, spread = critic.value_normaliser.units()
        target = ((advantage + value - centre) / spread).astype(np.float32)

        def loss(chosen: Array) -> Tensor:
            wanted = tensor(target[chosen], self._policy.device)
            error = squared_error(values_of(chosen), wanted)
            self._learner.log(value_loss=0.5 * error.detach())
            weighted: Tensor = 0.5 * algo.value_coef * error
            return weighted

        for _ in range(epochs):
            for chosen in np.array_split(self._learner.rng.permutation(closed), minibatches):
                parts = [chosen[part] for part in microbatches(sizes[chosen], algo.microbatch_size)]
                self._step(parts, loss, lr)

        known = np.c_[self._awaited, np.stack([records.number, advantage, value])[:, closed]]
        known = known[:, np.argsort(known[0])]
        self._awaited = known[:, np.isin(known[0], records.awaited)]
        decided = rollout.batch["record"] if len(rollout.batch) else np.zeros(0)
        # A row decided before this learner was made, as at a league's reset, has no record here.
        found = np.isin(decided, known[0])
        of_rows = np.stack([np.zeros(len(decided)), np.full(len(decided), centre)])
        of_rows[:, found] = known[1:, np.searchsorted(known[0], decided[found])]
        return of_rows[0], of_rows[1]

    def _observe_inputs(
        self, critic: TeamCritic, records: TeamRecords, all_reduce: AllReduce
    ) -> None:
        critic.observe_members(records, all_reduce)
        if critic.state_normaliser.active:
            none = np.zeros((0, len(critic.state_normaliser.mean)))
            critic.state_normaliser.observe(
                none if records.state is None else records.state, all_reduce
            )

    def state_dict(self) -> dict[str, Any] | None:
        if self._critic is None:
            return None
        return {
            "spaces": [spaces.description for spaces in self._critic.known.values()],
            "state_width": len(self._critic.state_normaliser.mean),
            "weights": weights_of(self._critic),
            "step": self._step.state_dict(),
            "awaited": self._awaited,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        set_weights(self._fit_to(saved["spaces"], saved["state_width"]), saved["weights"])
        self._step.load_state_dict(saved["step"])
        self._awaited = saved["awaited"]
