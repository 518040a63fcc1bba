"""Our side of the races against JaxMARL's IPPO and BenchMARL's MAPPO, with default settings.

Run: python benchmarks/simulator_races.py 2s3z|3s5z|navigation|balance [--minutes 15] [--ranks 2]

The clock starts before the imports, so it counts compiling. It stops while a policy is evaluated.
As in those baselines' training logs, actions are sampled, and a return is that of one agent.
The defaults' schedules span `--steps`, so choose a budget that ends within the minutes.
"""

import time

STARTED = time.perf_counter()

from typing import Any, Literal, NamedTuple  # noqa: E402

import tyro  # noqa: E402

import marl  # noqa: E402

SMAX = "jaxmarl/HeuristicEnemySMAX"
EPISODES = 400
"""About as many as end in one rollout of JaxMARL's IPPO, over which it takes its win rate."""
BATTLE = {"see_enemy_actions": True, "walls_cause_death": True, "attack_mode": "closest"}
NAVIGATION = {
    "max_steps": 100,
    "n_agents": 3,
    "collisions": True,
    "agents_with_same_goal": 1,
    "split_goals": False,
    "observe_all_goals": False,
    "shared_rew": False,
    "lidar_range": 0.35,
    "agent_radius": 0.1,
}
BALANCE = {"max_steps": 100, "n_agents": 4, "random_package_pos_on_line": True, "package_mass": 5}


class Race(NamedTuple):
    env: str
    env_args: dict[str, Any]
    """As in the baseline's config."""
    steps: int


RACES = {
    "2s3z": Race(SMAX, {"scenario": "2s3z", **BATTLE}, 2_000_000),
    "3s5z": Race(SMAX, {"scenario": "3s5z", **BATTLE}, 10_000_000),
    "navigation": Race("vmas/navigation", NAVIGATION, 4_000_000),
    "balance": Race("vmas/balance", BALANCE, 4_000_000),
}


def main(
    task: Literal["2s3z", "3s5z", "navigation", "balance"],
    /,
    steps: int | None = None,
    minutes: float = 15,
    wins: float = 2,
    every: float = 10,
    ranks: int = 1,
    seed: int = 0,
    critic: Literal["auto", "local", "central", "team"] = "auto",
) -> None:
    """Evaluates after `every` seconds, until `steps` decisions, `minutes` or the rate `wins`."""
    race = RACES[task]
    steps, paused, paused_cpu, due = steps or race.steps, 0.0, 0.0, 0.0

    def look(trainer, metrics):
        nonlocal paused, paused_cpu, due
        now, cpu = time.perf_counter(), time.process_time()
        seconds = now - STARTED - paused
        if seconds < min(due, 60 * minutes) and trainer.steps < steps:
            return True
        due = seconds + every
        result = marl.evaluate(
            race.env,
            trainer.policies,
            env_args=race.env_args,
            episodes=EPISODES,
            num_envs=EPISODES,
            seed=10_000 + seed,
        )
        (mean_return,), won = result.mean_return.values(), sum(result.win_rate.values())
        score = f"wins {won:.3f}" if result.win_rate else f"return {mean_return:.3f}"
        clocks = f"{seconds:7.1f} s  {cpu - paused_cpu:7.1f} CPU s of rank 0"
        counts = f"{metrics['ticks']:>10,.0f} ticks  {trainer.steps:>10,} decisions"
        print(f"{clocks}  {counts}  {score}", flush=True)
        paused += time.perf_counter() - now
        paused_cpu += time.process_time() - cpu
        return won < wins and seconds < 60 * minutes

    settings = {"env_args": race.env_args, "steps": steps, "ranks": ranks, "seed": seed}
    with marl.Trainer(race.env, marl.PPO(critic=critic), **settings) as trainer:
        metrics = trainer.train(callback=look, progress=False)
        print({key: round(value, 3) for key, value in metrics.items() if key.startswith("time/")})


if __name__ == "__main__":
    tyro.cli(main)
