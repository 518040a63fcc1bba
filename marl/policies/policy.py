"""A network for one pair of spaces, with all that acting and learning need around it."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Literal, Self, TypeVar

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from marl.data.batch import Array
from marl.data.sequences import starts_of
from marl.errors import MarlError, SettingsError
from marl.kernels import check_shape, choices, gate
from marl.policies.actor import Actor
from marl.policies.distribution import Distribution, distribution_of, full_mask, given_best_verb
from marl.policies.extra_inputs import id_codes
from marl.policies.inputs import Columns, InputLayout
from marl.policies.legal_actions import LISTED, listed_codec
from marl.policies.mlp import MLP
from marl.policies.network import Network, NetworkSpec, Outputs, check_outputs
from marl.policies.network_actors import fastest_actor
from marl.policies.normaliser import AllReduce, PopArt
from marl.policies.standard_network import StandardNetwork
from marl.policies.tensors import tensor
from marl.settings.base import filled
from marl.settings.encoding import encode, is_whole
from marl.settings.net import PLAIN_LAYERS, NetLike, as_net, has_own_code
from marl.settings.own_code import RemembersArguments, is_built_in
from marl.worlds.codecs.actions import NO_BOUND
from marl.worlds.masks import LooseMaskReader
from marl.worlds.spaces import Spaces

Head = Literal["actor_critic", "q", "dueling_q"]
Module = TypeVar("Module", bound=nn.Module)
_PROBE_ROWS = 3


class Policy(RemembersArguments, nn.Module):
    """A torch module that acts for any number of agents with these spaces.

    Trainers make these. Make one yourself to start from a seed or weights of your own; for DQN,
    give `head="dueling_q"` or `"q"`. A subclass's `forward` is used in acting, in learning and in
    snapshots, which keep its weights, its buffers and its constructor's arguments.
    """

    fused = True

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        net: NetLike | None = None,
        *,
        head: Head = "actor_critic",
        seed: int | None = 0,
    ) -> None:
        """With `seed=None` the weights are left for the caller to load."""
        super().__init__()
        if type(self) is Policy:
            self._arguments = (), {}  # Its attributes say it all.
        self.spaces = Spaces(observation_space, action_space)
        if head not in ("actor_critic", "q", "dueling_q"):
            raise SettingsError(f"head must be 'actor_critic', 'q' or 'dueling_q', not {head!r}")
        if head != "actor_critic" and not self.spaces.action.discrete:
            raise SettingsError(
                f"DQN needs Discrete actions, as do VDN and QMIX, not {action_space}; use PPO"
            )
        self.net, self.head = filled(as_net(net), PLAIN_LAYERS), head
        self.trainable = True
        self.evaluation_epsilon = 0.0
        self.plays_the_rest = False
        """Whether agents beyond `max_policies` shared it in training, and so do elsewhere."""
        self.pair_masks = False
        """Whether it has trained with tables of legal pairs, which its export then takes."""
        self.layout = InputLayout(self.spaces, self.net)
        codec = self.spaces.action
        shapes, logits = self.layout.shapes(), codec.mask_width + codec.reals
        spec = NetworkSpec(
            observation_space, action_space, shapes, logits, self.net, head, self.layout
        )
        self.network = seeded_build(lambda: self.make_network(spec), seed)
        self.layout.add_state(self.network.state_size)
        self.value_normaliser = PopArt()
        self.log_std = nn.Parameter(torch.zeros(codec.reals)) if codec.reals else None
        self.measure_action_bounds(NO_BOUND)
        self.eval()

    def make_network(self, spec: NetworkSpec) -> Network:
        """Override this to ask the network for other outputs, with `dataclasses.replace(spec)`."""
        if spec.net.network is None:
            return StandardNetwork(spec)
        network = spec.net.network(spec)
        if not isinstance(network, Network):
            raise SettingsError(f"Net(network=...) must give a marl.Network, not {network!r:.100}")
        try:
            outputs = self._probe(network.eval())
        except MarlError:
            raise
        except Exception as error:
            shapes = {name: ["rows", *shape] for name, shape in spec.shapes.items()}
            raise SettingsError(
                f"{type(network).__name__} cannot read its inputs {shapes}: "
                f"{type(error).__name__}: {error}"
            ) from error
        check_outputs(network, outputs, _PROBE_ROWS, spec)
        if self.head == "dueling_q" and outputs.value is None:
            raise SettingsError(
                f"a dueling head needs a value, which {type(network).__name__} does not give; "
                "add one, or set dueling=False"
            )
        return network

    @torch.no_grad()
    def _probe(self, network: Network) -> Outputs:
        device = next(network.parameters(), torch.zeros(0)).device
        inputs = self.layout.tensors(self.layout.blank(_PROBE_ROWS), device)
        size = network.state_size
        state = torch.zeros(_PROBE_ROWS, size, device=device) if size else None
        return network.unroll(inputs, state, None, True)

    def measure_action_bounds(self, widest_bound: float) -> None:
        """The network works in units of half a Box's width, unless the bounds reach this far."""
        self.widest_bound = widest_bound
        if not self.spaces.action.reals:
            return
        low, high = self.spaces.action.real_bounds()
        bounded = np.abs(high) + np.abs(low) < widest_bound
        # Where a side is open, start inside the other: a clipped action teaches nothing.
        inside = np.minimum(np.maximum(0.0, low + 1), high - 1)
        low, high = np.where(bounded, low, inside - 1), np.where(bounded, high, inside + 1)
        options = self.spaces.action.mask_width
        if self.net.network is None:
            options = self.layout.targets.logits
        self._centre = np.r_[np.zeros(options), (low + high) / 2].astype(np.float32)
        radius = np.where(high > low, (high - low) / 2, 1.0)
        self._radius = np.r_[np.ones(options), radius].astype(np.float32)
        weight = bounded * 1.5**0.5  # A uniform action's variance is radius^2 / 3.
        self._overshoot_scales = np.array([(low + high) / 2, weight / radius, weight], np.float32)

    @property
    def observation_space(self) -> Space[Any]:
        return self.spaces.obs.space

    @property
    def action_space(self) -> Space[Any]:
        return self.spaces.action.space

    @property
    def device(self) -> torch.device:
        return self.value_normaliser.count.device

    @property
    def state_size(self) -> int:
        return self.network.state_size

    @property
    def feature_width(self) -> int:
        """The width of `Outputs.features`, for a head of your own."""
        return self._probe(self.network).features.shape[1]

    @property
    def gives_values(self) -> bool:
        """Whether the network has a value output. A user's network may have none."""
        return self._probe(self.network).value is not None

    @property
    def needs_infos(self) -> bool:
        return bool(self.net.info_keys)

    @property
    def always_greedy(self) -> bool:
        """Whether it takes its best action, epsilon aside, as a policy of Q-values does."""
        return self.head != "actor_critic"

    def frozen(self) -> Self:
        """A copy that no trainer changes."""
        shared = (self.spaces, self.net, self.layout, self._arguments)
        twin = copy.deepcopy(self, {id(part): part for part in shared})
        twin.trainable = False
        for part in twin.modules():
            if isinstance(part, nn.RNNBase):
                part.flatten_parameters()  # A copy's weights lie apart, which cuDNN pays for.
        return twin.requires_grad_(False).eval()

    def make_actor(self) -> Actor:
        """The actor that chooses this policy's actions. By default it samples from `forward`."""
        if type(self).distribution is not Policy.distribution:
            raise SettingsError(
                f"{type(self).__name__} has a distribution of its own, which the built-in actor "
                "would not sample from; override make_actor too"
            )
        return fastest_actor(self)

    def forward(
        self,
        columns: Columns,
        lengths: Array | None = None,
        *,
        state: Tensor | None = None,
        value: bool = True,
    ) -> Outputs:
        """Run a Batch, or a dict of arrays or of tensors named like the network's inputs.

        With `lengths`, the rows are sequences, unrolled from their first states.
        """
        inputs = self.layout.tensors(columns, self.device)
        state = self._first_states(columns, lengths) if state is None else state
        outputs = self.network.unroll(inputs, state, lengths, value)
        logits, values = outputs.logits, outputs.value if value and self.head != "q" else None
        if self.head == "dueling_q" and values is not None:
            logits = logits + (values - logits.mean(dim=1))[:, None]
        if self.log_std is not None:
            device = logits.device
            logits = tensor(self._centre, device).addcmul(logits, tensor(self._radius, device))
        if logits is outputs.logits and values is outputs.value:
            return outputs
        return dataclasses.replace(outputs, logits=logits, value=values)

    def _first_states(self, columns: Columns, lengths: Array | None) -> Tensor | None:
        if not self.state_size:
            return None
        if "state" not in columns:
            raise SettingsError(
                "the network has a memory, whose state these rows lack; only its own actor adds it"
            )
        stored = columns["state"]
        return tensor(stored if lengths is None else stored[starts_of(lengths)], self.device)

    def values(self, columns: Columns) -> Tensor:
        """The critic's normalised values alone, each row from its own stored state."""
        network, values = self.network, None
        if not (isinstance(network, StandardNetwork) and gate.is_unmodified(self)):
            values = self(columns).value
        elif network.critic:
            inputs = self.layout.tensors(columns, self.device)
            features, _ = network.features(inputs, self._first_states(columns, None))
            values = network.critic(features)[:, 0]
        if not isinstance(values, Tensor):
            raise SettingsError(
                f"a local critic needs a value, which {type(network).__name__} does not give; "
                'add one to its Outputs, or use critic="team"'
            )
        return values

    def action_log_std(self) -> Tensor | None:
        """In the action's own units. The network works in units of half the space's width."""
        if (log_std := self.log_std) is None:
            return None
        return log_std + tensor(np.log(self._radius[-log_std.shape[0] :]), log_std.device)

    def overshoot(self, outputs: Outputs) -> Tensor:
        """[rows]: E[(a - centre)^2] / 2, over the variance of a uniform action, in bounded Boxes.

        Entropy less this is greatest for a Gaussian that just fills the bounds. Entropy alone
        would pay for ever more spread, though what lies beyond the bounds is clipped.
        """
        assert self.log_std is not None
        logits, reals = outputs.logits, self.spaces.action.reals
        means = logits if logits.shape[1] == reals else logits[:, -reals:]
        centre, of_mean, of_deviation = tensor(self._overshoot_scales, logits.device).unbind()
        mean, deviation = (means - centre) * of_mean, self.log_std.exp() * of_deviation
        return (mean * mean + deviation * deviation).sum(dim=1)

    def distribution(self, columns: Columns, outputs: Outputs) -> Distribution:
        """The distribution over the legal actions of these rows, given the outputs for them."""
        codec, fused = self.spaces.action, gate.takes(self, outputs.logits)
        if LISTED in columns:
            codec = listed_codec(outputs.logits.shape[1])
        mask = self.layout.legal(columns)
        return distribution_of(codec, outputs.logits, self.action_log_std(), mask, fused)

    def greedy(self, outputs: Outputs, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The actor's greedy decision in pure torch, for export. Override it along with the actor.

        Returns [rows, choices] counted from 0, [rows, real numbers], and each option's probability,
        given the greedy verb. `mask` may have a table of pairs.
        """
        codec = self.spaces.action
        width, sizes = outputs.logits.shape[1] - codec.reals, codec.sizes.tolist()
        logits, reals = outputs.logits[:, :width], outputs.logits[:, width:]
        if not width:
            return logits.long(), reals, logits
        logits, mask = given_best_verb(codec, outputs.logits, mask)
        chosen, chances = [], []
        for part, legal in zip(logits.split(sizes, 1), mask.split(sizes, 1), strict=True):
            part = part.masked_fill(~legal, -torch.inf)
            chosen.append(part.argmax(dim=1, keepdim=True))
            best = torch.arange(part.shape[1], device=part.device) == chosen[-1]
            own = best.float() if self.always_greedy else part.softmax(dim=1)
            uniform = legal.float() / legal.float().sum(dim=1, keepdim=True)
            chances.append(own + self.evaluation_epsilon * (uniform - own))
        return torch.cat(chosen, dim=1), reals, torch.cat(chances, dim=1)

    def observe_inputs(self, columns: Columns, all_reduce: AllReduce) -> None:
        codec = self.spaces.action
        if codec.pairs and not self.pair_masks and "mask" in columns:
            self.pair_masks = columns["mask"].shape[1] > codec.mask_width
        # A table gets its input columns with its first row, which a rank may not have had.
        self.network.observe(columns if len(columns["t"]) else self.layout.blank(0), all_reduce)

    def observe_targets(self, targets: Array, all_reduce: AllReduce) -> None:
        """Update PopArt's statistics from these targets, and keep the predictions unchanged."""
        self.network.rescale_values(*self.value_normaliser.observe(targets, all_reduce))

    @torch.no_grad()
    def probabilities(
        self, obs: Any, info: Mapping[str, Any] | None = None, *, agent: Hashable = None
    ) -> Array:
        """The probability of each Discrete action, if this were a life's first decision."""
        codec = self.spaces.action
        if not codec.discrete:
            raise SettingsError(f"probabilities() needs Discrete actions, not {codec.space}")
        info = info or {}
        try:
            packed = self.spaces.obs.pack([obs])
        except ValueError as error:
            raise SettingsError(f"the observation {error}") from None
        legal = LooseMaskReader().mask(codec, None, obs, {None: info})
        mask = full_mask(
            self.layout.legal({"obs": packed, "mask": codec.pack_masks([legal])}), 1, codec
        )
        columns = self.layout.at_birth(packed, [info]) | {"mask": mask}
        if self.net.agent_id:
            if agent is None:
                raise SettingsError("this policy reads the agent's id, so give it as agent=")
            columns["agent_id"] = id_codes([agent])
        logits = np.ascontiguousarray(self(columns, value=False).logits.cpu().numpy())
        check_shape("the policy's logits", logits, mask.shape)
        epsilon = np.full(1, self.evaluation_epsilon)
        chances: Array = choices.choice_probabilities(logits, mask, self.always_greedy, epsilon)[0]
        return chances


def runs_own_code(policy: Policy) -> bool:
    return has_own_code(policy.net) or not (is_built_in(policy) and is_whole(encode(policy.net)))


@contextlib.contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Give torch a stream of our own, and the caller's back afterwards."""
    gpus = [device.index] if device and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        for stream in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
            stream.manual_seed(seed % 2**63)
        yield


def seeded_build(build: Callable[[], Module], seed: int | None) -> Module:
    """Make a module without moving the caller's random stream. None skips careful initialising."""
    with seeded(seed or 0):
        module = build()
        for part in module.modules() if seed is not None else ():
            if isinstance(part, MLP):
                part.initialise()
    return module.eval()
