"""Train briefly and evaluate on every env of the usual packages, with no wrapper and no env_args.

Run: python benchmarks/zoo.py [--only classic mpe] [--steps 600]
It exits with 1 if an env fails.
"""

import math
import pkgutil
import sys
from contextlib import closing, redirect_stdout

import tyro

import marl
from marl.worlds import EnvSource, env_style, list_envs

MAX_TICKS = 40
POLICIES_NAMED = 4


def versioned_modules(package):
    found = pkgutil.iter_modules(pkgutil.resolve_name(package).__path__)
    return [f"{package}.{module.name}" for module in found if module.name[-1].isdigit()]


def zoo():
    """Envs by family, each as the text that a user would pass."""
    ids = list_envs()
    registered = ("classic", "butterfly", "sisl", "mpe")
    return {family: [i for i in ids if i.startswith(f"{family}/")] for family in registered} | {
        "generated": versioned_modules("pettingzoo.test.example_envs"),
        "magent2": versioned_modules("magent2.environments"),
        # The package registers one env in about 2,000 sizes. These cover its two switches.
        "lbforaging": [
            "lbforaging:Foraging-8x8-2p-2f-v3",
            "lbforaging:Foraging-2s-10x10-3p-3f-coop-v3",
        ],
        "gymnasium": ["CartPole-v1"],
    }


def train_and_evaluate(env, steps):
    """The trained policies and their evaluation."""
    algo = marl.PPO(batch_size=steps // 2, epochs=1)
    with marl.Trainer(env, algo, num_envs=2, max_ticks=MAX_TICKS) as trainer:
        trainer.train(steps)
    policies = dict(trainer.policies)
    result = marl.evaluate(env, policies, episodes=2, max_ticks=MAX_TICKS)
    if not result.mean_return or not all(map(math.isfinite, result.mean_return.values())):
        raise ValueError(f"the evaluation gave {result.mean_return}")
    return policies, result


def describe(env, steps):
    """The style, the policies made, and what happened."""
    with closing(EnvSource(env).make()) as example:
        style = env_style(example)
    policies, result = train_and_evaluate(env, steps)
    names = ", ".join(f"`{name}`" for name in list(policies)[:POLICIES_NAMED])
    if len(policies) > POLICIES_NAMED:
        names += f" and {len(policies) - POLICIES_NAMED} more"
    return style, names, f"trained; evaluated {len(result.lives):,} lives"


def main(only: tuple[str, ...] = (), steps: int = 600) -> None:
    """Print a row for each env.

    Args:
        only: Keep the envs whose name contains one of these texts.
        steps: Decisions to train for.
    """
    envs = [env for family in zoo().values() for env in family]
    envs = [env for env in envs if not only or any(text in env for text in only)]
    if not envs:
        sys.exit(f"no env's name contains any of {only}")
    print("| Env | Style | Policies made | Result |\n|---|---|---|---|", flush=True)
    failed = False
    for env in envs:
        try:
            with redirect_stdout(sys.stderr):
                cells = describe(env, steps)
        except Exception as error:
            failed = True
            cells = "", "", f"fails: {type(error).__name__}: {' '.join(str(error).split())}"
        print(f"| `{env}` | {' | '.join(cells)} |", flush=True)
    sys.exit(int(failed))


if __name__ == "__main__":
    tyro.cli(main)
