"""Work that follows each update."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from marl.algorithms.common.update import checked_metrics
from marl.errors import SettingsError
from marl.runs.checkpoints import load_stored_state, storable
from marl.settings.encoding import Unstored, code_location, decode, encode_argument, found_class
from marl.settings.own_code import RemembersArguments

if TYPE_CHECKING:
    from marl.training.trainer import Trainer

Metrics = dict[str, float]


class Hook(RemembersArguments):
    """Subclass this, and give instances to a Trainer or a League as `hooks=[...]`.

    A resume makes each hook again from its class and its constructor's arguments, where those can
    be stored, and then loads its `state_dict`.
    """

    every_rank: ClassVar[bool] = False
    """Whether every rank runs a copy of it. By default only rank 0 does, after those that do."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        # Encoded now, since the hook may go on to change a list that it was given.
        vars(made)["_arguments"] = (
            tuple(map(encode_argument, args)),
            {name: encode_argument(value) for name, value in kwargs.items()},
        )
        return made

    def start(self, trainer: "Trainer") -> None:
        """Called once the trainer is ready, and on a resume after `load_state_dict`."""

    def after_update(self, trainer: "Trainer", metrics: Metrics) -> Mapping[str, float] | None:
        """Called with a copy of each update's metrics. A returned dict is logged with them."""
        return None

    def close(self) -> None:
        """Called when the trainer closes."""

    def state_dict(self) -> Mapping[str, Any]:
        """What a checkpoint keeps, as plain values, arrays and tensors in dicts and lists."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:
            raise SettingsError(f"{type(self).__name__} has state_dict, but no load_state_dict")


def check_hooks(hooks: object) -> list[Hook]:
    if not isinstance(hooks, Iterable) or isinstance(hooks, str | Mapping):
        raise SettingsError(f"hooks must be a list of marl.Hook instances, not {hooks!r:.100}")
    listed = list(hooks)
    for hook in listed:
        if not isinstance(hook, Hook):
            hint = f"; write {hook.__name__}()" if inspect.isclass(hook) else ""
            raise SettingsError(f"hooks must be marl.Hook instances, not {hook!r:.100}{hint}")
    return listed


def run_hook(hook: Hook, trainer: "Trainer", metrics: Metrics) -> Metrics:
    source = f"{type(hook).__name__}.after_update"
    added = checked_metrics(hook.after_update(trainer, dict(metrics)), source)
    if taken := [name for name in added if metrics.get(name, added[name]) != added[name]]:
        raise SettingsError(f"{source} gave {taken[0]!r}, which is logged already; rename it")
    return added


def describe_hooks(hooks: Sequence[Hook]) -> list[dict[str, Any]]:
    """How to make each again, for the settings of a stored run."""
    return [
        {
            "name": type(hook).__name__,
            "class": code_location(type(hook)),
            "args": list(hook._arguments[0]),
            "kwargs": hook._arguments[1],
        }
        for hook in hooks
    ]


def rebuilt_hook(stored: Mapping[str, Any]) -> Hook | None:
    """None if its class or an argument cannot be had back."""
    try:
        kind = found_class(stored["class"], Hook) if stored["class"] else None
        args = [decode(value) for value in stored["args"]]
        kwargs = {name: decode(value) for name, value in stored["kwargs"].items()}
    except Unstored:
        return None
    return kind(*args, **kwargs) if kind else None


def hook_states(hooks: Sequence[Hook]) -> list[tuple[str, Any]]:
    return [(type(hook).__name__, storable(hook)) for hook in hooks]


def load_hook_states(hooks: Sequence[Hook], saved: Sequence[tuple[str, Any]]) -> None:
    """Each hook gets the first unused state of its class, so that hooks may be added or dropped."""
    unused = list(saved)
    for hook in hooks:
        names = [name for name, _ in unused]
        if type(hook).__name__ in names:
            load_stored_state(hook, unused.pop(names.index(type(hook).__name__))[1])
