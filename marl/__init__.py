"""Multi-agent RL for envs whose agents are born, die and come back."""

from typing import TYPE_CHECKING

from marl.lazy import lazy_names

if TYPE_CHECKING:
    from marl.data.batch import Batch
    from marl.data.sequences import Sequences
    from marl.errors import EnvError, MarlError, SettingsError, StorageError, TrainingError
    from marl.league.league import League
    from marl.policies.policy import Policy
    from marl.policies.scripted import Random, Scripted
    from marl.policies.store import PolicyStore
    from marl.sampling.player import Player
    from marl.sampling.sampler import Sampler
    from marl.settings.algorithms import A2C, DQN, PPO
    from marl.settings.exploration import EpsilonGreedy
    from marl.settings.net import Net
    from marl.settings.schedule import Linear
    from marl.training.checkpoints import load
    from marl.training.evaluation import evaluate
    from marl.training.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "A2C",
    "DQN",
    "PPO",
    "Batch",
    "EnvError",
    "EpsilonGreedy",
    "League",
    "Linear",
    "MarlError",
    "Net",
    "Player",
    "Policy",
    "PolicyStore",
    "Random",
    "Sampler",
    "Scripted",
    "Sequences",
    "SettingsError",
    "StorageError",
    "Trainer",
    "TrainingError",
    "evaluate",
    "load",
]

# Imported on first use, so that `marl --help`, env workers and the pytest plugin need no torch.
_HOMES = {
    "data.batch": ["Batch"],
    "data.sequences": ["Sequences"],
    "errors": ["EnvError", "MarlError", "SettingsError", "StorageError", "TrainingError"],
    "league.league": ["League"],
    "policies.policy": ["Policy"],
    "policies.scripted": ["Random", "Scripted"],
    "policies.store": ["PolicyStore"],
    "sampling.player": ["Player"],
    "sampling.sampler": ["Sampler"],
    "settings.algorithms": ["A2C", "DQN", "PPO"],
    "settings.exploration": ["EpsilonGreedy"],
    "settings.net": ["Net"],
    "settings.schedule": ["Linear"],
    "training.checkpoints": ["load"],
    "training.evaluation": ["evaluate"],
    "training.trainer": ["Trainer"],
}
__getattr__, __dir__ = lazy_names(__name__, _HOMES, ["league", "report", "testing"])
