"""Tune PPO with optuna (pip install optuna), which stops the trials that fall behind.

python examples/tune_optuna.py [TRIALS] [STEPS]
"""

import sys

import optuna

import marl

ENV = "fast/simple_spread-v4"
CHECKS = 4
TRIALS = int(sys.argv[1]) if len(sys.argv) > 1 else 30
STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else 200_000


def scores(settings, seed):
    """Train, and yield the return at each check."""
    with marl.Trainer(ENV, marl.PPO(**settings), steps=STEPS, seed=seed) as trainer:
        for _ in range(CHECKS):
            trainer.train(STEPS // CHECKS)
            result = marl.evaluate(ENV, trainer.policies, episodes=32, seed=10_000 + seed)
            yield result.mean_return["agent"]


def objective(trial):
    settings = {
        "lr": trial.suggest_float("lr", 1e-4, 1e-2, log=True),
        "entropy_coef": trial.suggest_float("entropy_coef", 1e-4, 1e-1, log=True),
    }
    for check, score in enumerate(scores(settings, seed=trial.number)):
        trial.report(score, check)
        if trial.should_prune():
            raise optuna.TrialPruned
    return score


study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
study.optimize(objective, n_trials=TRIALS)
# The best trial was partly the luckiest, so its settings are judged again on a fresh seed.
*_, fresh = scores(study.best_params, seed=TRIALS)
print(f"best: {study.best_params}, return {study.best_value:.2f}, on a fresh seed {fresh:.2f}")
