"""IPPO on JaxMARL's port of simple_spread, with sampling and learning in one compiled function.

JaxMARL's package leaves its baselines out, so this follows the method of its
baselines/IPPO/ippo_ff_mpe.py: an actor and a critic apart, orthogonal weights, a clipped value
loss, advantages standardised in each minibatch, and no scaling of observations or returns.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import jaxmarl
import optax
import workloads as shared
from trial import Trial

# The port ends an episode one tick after `max_steps`, so this gives mpe2's 25 ticks.
ENV = jaxmarl.make("MPE_simple_spread_v3", max_steps=24)
EPISODE_TICKS, MINIBATCHES = 25, shared.BATCH // shared.MINIBATCH
OPTIMISER = optax.chain(
    optax.clip_by_global_norm(shared.MAX_GRAD_NORM), optax.adam(shared.LR, eps=1e-5)
)


class Networks(nn.Module):
    @nn.compact
    def __call__(self, obs):
        def mlp(outputs, gain):
            x = obs
            for width in shared.HIDDEN:
                x = nn.tanh(nn.Dense(width, kernel_init=nn.initializers.orthogonal(2**0.5))(x))
            return nn.Dense(outputs, kernel_init=nn.initializers.orthogonal(gain))(x)

        return nn.log_softmax(mlp(ENV.action_space(ENV.agents[0]).n, 0.01)), mlp(1, 1.0)[..., 0]


class Worlds(NamedTuple):
    obs: jax.Array
    state: object
    returns: jax.Array
    """Each agent's, so far in its episode."""


def stacked(by_agent):
    return jnp.concatenate([by_agent[agent] for agent in ENV.agents])


def chosen(log_probs, action):
    return jnp.take_along_axis(log_probs, action[:, None], axis=1)[:, 0]


def sample(weights, worlds, key, ticks):
    """A batch of rows with their advantages, and the count and summed return of ended lives."""

    def tick(worlds, key):
        keys = jax.random.split(key, 1 + len(worlds.obs) // ENV.num_agents)
        log_probs, value = Networks().apply(weights, worlds.obs)
        action = jax.random.categorical(keys[0], log_probs)
        actions = dict(zip(ENV.agents, action.reshape(ENV.num_agents, -1), strict=True))
        obs, state, reward, done, _ = jax.vmap(ENV.step)(keys[1:], worlds.state, actions)
        reward, done = stacked(reward), stacked(done)
        returns = worlds.returns + reward
        row = worlds.obs, action, chosen(log_probs, action), value
        return Worlds(stacked(obs), state, returns * ~done), (row, reward, done, returns * done)

    def look_back(later, now):
        (later_advantage, later_value), (value, reward, done) = later, now
        ahead = later_value + shared.LAMBDA * later_advantage
        advantage = reward + shared.GAMMA * ~done * ahead - value
        return (advantage, value), advantage

    worlds, (rows, reward, done, returns) = jax.lax.scan(tick, worlds, jax.random.split(key, ticks))
    last = jnp.zeros(len(worlds.obs)), Networks().apply(weights, worlds.obs)[1]
    _, advantage = jax.lax.scan(look_back, last, (rows[-1], reward, done), reverse=True, unroll=8)
    batch = [column.reshape(-1, *column.shape[2:]) for column in (*rows, advantage)]
    return worlds, batch, jnp.array([done.size, done.sum(), returns.sum()])


def loss(weights, obs, action, old_log_prob, old_value, advantage):
    log_probs, value = Networks().apply(weights, obs)
    target = old_value + advantage
    held_value = old_value + jnp.clip(value - old_value, -shared.CLIP, shared.CLIP)
    error = jnp.maximum((value - target) ** 2, (held_value - target) ** 2)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    ratio = jnp.exp(chosen(log_probs, action) - old_log_prob)
    held_ratio = jnp.clip(ratio, 1 - shared.CLIP, 1 + shared.CLIP)
    gain = jnp.minimum(ratio * advantage, held_ratio * advantage)
    entropy = -(jnp.exp(log_probs) * log_probs).sum(axis=1)
    return (shared.VALUE_WEIGHT * error - gain - shared.ENTROPY_WEIGHT * entropy).mean()


@jax.jit
def update(learner, worlds, key):
    def step(learner, minibatch):
        weights, moments = learner
        change, moments = OPTIMISER.update(jax.grad(loss)(weights, *minibatch), moments)
        return (optax.apply_updates(weights, change), moments), None

    def epoch(learner, key):
        order = jax.random.permutation(key, len(batch[0])).reshape(MINIBATCHES, -1)
        return jax.lax.scan(step, learner, [column[order] for column in batch])

    key, for_sampling, for_epochs = jax.random.split(key, 3)
    ticks = round(shared.BATCH / len(worlds.obs))
    worlds, batch, counts = sample(learner[0], worlds, for_sampling, ticks)
    learner, _ = jax.lax.scan(epoch, learner, jax.random.split(for_epochs, shared.EPOCHS))
    return learner, worlds, key, counts


def main(trial):
    @jax.jit
    def start(key):
        key, for_weights, for_worlds = jax.random.split(key, 3)
        obs, state = jax.vmap(ENV.reset)(jax.random.split(for_worlds, trial.config["num_envs"]))
        obs = stacked(obs)
        weights = Networks().init(for_weights, obs[0])
        return (weights, OPTIMISER.init(weights)), Worlds(obs, state, jnp.zeros(len(obs))), key

    meter, running = shared.new_meter(trial.folder), start(jax.random.PRNGKey(trial.seed))
    while True:
        *running, counts = update(*running)
        for place, count in enumerate(counts.tolist()):
            meter[place] += count
        agents = len(running[1].obs)
        if meter[1] != meter[0] // agents // EPISODE_TICKS * agents:
            raise RuntimeError(f"JaxMARL's episodes are not {EPISODE_TICKS} ticks long")
        trial.note_update()


if __name__ == "__main__":
    main(Trial.given())
