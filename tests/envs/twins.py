"""The twins, their originals, and random arguments that both take."""

import gymnasium
from lbforaging.foraging import ForagingEnv

PARTICLES = {
    "fast/simple_spread-v4": "mpe/simple_spread-v4",
    "fast/simple_tag-v4": "mpe/simple_tag-v4",
    "fast/simple_adversary-v3": "mpe/simple_adversary-v3",
    "fast/simple_speaker_listener-v4": "mpe/simple_speaker_listener-v4",
    "fast/simple_reference-v3": "mpe/simple_reference-v3",
}


def particle_arguments(twin, rng):
    def between(low, high):
        return int(rng.integers(low, high + 1))

    def sometimes(value):
        return value if between(0, 2) == 0 else None

    arguments = {"max_cycles": between(1, 40), "continuous_actions": bool(between(0, 1))}
    if "spread" in twin or "reference" in twin:
        arguments["local_ratio"] = rng.random()
    if "spread" in twin or "adversary" in twin:
        arguments["N"] = between(1, 5)
    if "tag" in twin:
        arguments["num_good"], arguments["num_adversaries"] = between(1, 3), between(1, 4)
        arguments["num_obstacles"] = between(0, 3)
    if "spread" in twin or "tag" in twin:
        arguments["terminate_on_success"] = bool(between(0, 1))
    if "speaker" not in twin and "reference" not in twin:
        arguments["num_agent_neighbors"] = sometimes(between(1, 4))
        arguments["num_landmark_neighbors"] = sometimes(between(1, 4))
        arguments["radius"] = sometimes(0.3 + rng.random())
        arguments["knn_mode"] = ["compact", "masked"][between(0, 1)]
    return arguments


def foraging_arguments(rng):
    def between(low, high):
        return int(rng.integers(low, high + 1))

    def levels(count, low, high):
        return [between(low, high) for _ in range(count)] if between(0, 1) else between(low, high)

    players, foods, side, sight = between(1, 5), between(1, 4), between(3, 8), between(0, 4)
    own_food_levels = between(0, 1)
    return {
        "players": players,
        "min_player_level": levels(players, 1, 2),
        "max_player_level": levels(players, 2, 4),
        "min_food_level": levels(foods, 1, 2) if own_food_levels else 1,
        "max_food_level": levels(foods, 2, 4) if own_food_levels else None,
        "field_size": (side, side + between(0, 2) * (2 * sight < side)),
        "max_num_food": foods,
        "sight": sight,
        "max_episode_steps": between(1, 60),
        "force_coop": between(0, 3) == 0,
        "normalize_reward": bool(between(0, 1)),
        "observe_agent_levels": bool(between(0, 1)),
        "penalty": 0.1 * between(0, 1),
    }


class Forgetful(gymnasium.Wrapper):
    """lbforaging, without its habit of keeping players off the cells where they last stood."""

    def __init__(self, **arguments):
        # Not gymnasium.make, which takes max_episode_steps for itself.
        super().__init__(ForagingEnv(**arguments))

    def reset(self, *, seed=None, options=None):
        for player in self.unwrapped.players:
            player.position = None
        return self.env.reset(seed=seed, options=options)
