"""The env alone, with actions drawn beforehand, in one process or several."""

import itertools
import multiprocessing
import time

import numpy as np
from trial import Trial
from workloads import read_meters


def play(trial):
    env = trial.make_env()
    choices = env.action_space(None).n
    draws = itertools.cycle(np.random.default_rng(trial.seed).integers(choices, size=9973).tolist())
    while True:
        env.reset()
        while env.agents:
            env.step(dict(zip(env.agents, draws, strict=False)))


def main(trial):
    players = [
        multiprocessing.Process(target=play, args=(trial,), daemon=True)
        for _ in range(trial.config["processes"])
    ]
    for player in players:
        player.start()
    while all(player.is_alive() for player in players):
        started = read_meters(trial.folder)[0]
        time.sleep(0.25)
        if started:
            trial.note_update()


if __name__ == "__main__":
    main(Trial.given())
