from . import league as league
from . import report as report
from . import testing as testing
from .data.batch import Batch as Batch
from .data.sequences import Sequences as Sequences
from .errors import EnvError as EnvError
from .errors import MarlError as MarlError
from .errors import SettingsError as SettingsError
from .errors import StorageError as StorageError
from .errors import TrainingError as TrainingError
from .league.league import League as League
from .policies.policy import Policy as Policy
from .policies.scripted import Random as Random
from .policies.scripted import Scripted as Scripted
from .policies.store import PolicyStore as PolicyStore
from .sampling.player import Player as Player
from .sampling.sampler import Sampler as Sampler
from .settings.algorithms import A2C as A2C
from .settings.algorithms import DQN as DQN
from .settings.algorithms import PPO as PPO
from .settings.exploration import EpsilonGreedy as EpsilonGreedy
from .settings.net import Net as Net
from .settings.schedule import Linear as Linear
from .training.checkpoints import load as load
from .training.evaluation import evaluate as evaluate
from .training.trainer import Trainer as Trainer

__version__: str
