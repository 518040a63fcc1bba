"""The opponents that `eval_against` names."""

from typing import Any

from marl.evaluation import players
from marl.worlds import EnvSource


def env_bots(env: str) -> dict[str, Any]:
    bots = players.env_bots(EnvSource(env))
    return dict(bots.get("bots", bots))
