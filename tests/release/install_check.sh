#!/usr/bin/env bash
# Installs marl from a wheel and from a git URL, each in a clean venv outside the checkout, and runs
# it from a folder that has an envs/ of its own. The git install sees only what is committed.
# Usage: bash tests/release/install_check.sh [wheel] [git]
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH
(($#)) || set -- wheel git

write_project() {
    mkdir -p envs
    touch envs/__init__.py
    cat >envs/mine.py <<'PY'
import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv


class Relay(ParallelEnv):
    """Each runner acts once, and then hands over to a newborn."""

    def observation_space(self, agent):
        return Box(0, 1, (1,), np.float32)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.tick, self.agents = 0, ["runner_0"]
        return {"runner_0": np.zeros(1, np.float32)}, {}

    def step(self, actions):
        self.tick += 1
        self.agents = [f"runner_{self.tick}"] if self.tick < 10 else []
        seen = {agent: np.float32([self.tick / 10]) for agent in [*actions, *self.agents]}
        rewards = {agent: float(action) for agent, action in actions.items()}
        ended = {agent: agent in actions for agent in seen}
        return seen, rewards, ended, dict.fromkeys(seen, False), {}
PY
}

check_files() {
    "$1/python" - <<'PY'
import sys
from importlib.metadata import files
from pathlib import Path

import marl
import marl_envs

shipped = [path.as_posix() for path in files("marl-churn")]
for package in (marl, marl_envs):
    assert Path(package.__file__).is_relative_to(sys.prefix), package.__file__
    assert f"{package.__name__}/py.typed" in shipped, f"{package.__name__} has no py.typed"
assert any(path.endswith(".dist-info/licenses/LICENSE") for path in shipped), "no licence"
tops = {path.split("/")[0] for path in shipped if ".dist-info/" not in path} - {".."}
assert tops == {"marl", "marl_envs"}, tops
PY
}

for source in "$@"; do
    echo "== Installing from: $source"
    bin=$scratch/$source/venv/bin
    mkdir -p "$scratch/$source/my project"
    cd "$scratch/$source/my project"
    "$python" -m venv ../venv
    case $source in
    wheel)
        "$bin/pip" wheel --quiet --no-deps --wheel-dir ../dist "$root"
        what=$(echo ../dist/*.whl)
        ;;
    git) what=git+$("$bin/python" -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' "$root") ;;
    *) echo "Give wheel or git, not $source" >&2 && exit 2 ;;
    esac
    # Torch comes first and alone, so that nothing else can pull in another build of it.
    "$bin/pip" install --quiet --constraint "$root/constraints.txt" torch
    "$bin/pip" install --quiet --constraint "$root/constraints.txt" "$what"
    "$bin/pip" check

    write_project
    check_files "$bin"
    "$bin/marl" league churn/skirmish-v0 --steps 20k --snapshot-every 5k --out runs/league
    "$bin/marl" report runs/league
    "$bin/marl" check envs.mine:Relay
    "$bin/marl" train envs.mine:Relay --steps 5k --workers 1 --out runs/mine
    "$bin/marl" eval runs/mine --episodes 4
    cd "$scratch"
    rm -rf "${scratch:?}/$source"
done
echo "== Every install works"
