"""marl imitate."""

import contextlib
import inspect
import shlex
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from marl.cli.flags import flags_of, parse
from marl.cli.train import flat_setting, fresh_folder
from marl.errors import SettingsError
from marl.imitation.settings import ImitationSettings
from marl.runs.plan import flat_net
from marl.settings.base import Settings, hints
from marl.settings.net import Net


@dataclass(frozen=True)
class ImitateOptions(Settings):
    """Fit a policy and its critic to recorded games, and keep it as a run."""

    folder: str
    """The folder of games."""
    _: KW_ONLY
    out: str | None = None
    """The run's folder. By default a new one under runs/."""
    net: str | None = None
    """Your own marl.Network class, encoder or marl.Net, as file.py:Name."""
    assign: tuple[str, ...] = ()
    """Give agents whose id matches a glob pattern a policy of their own."""
    env: str | None = None
    """The env that the run is to play on. By default that of the games."""
    env_arg: tuple[str, ...] = ()
    """Add to the env's settings, or override one."""
    trust: bool = False
    """Take over the env and other code that games from elsewhere name. Yours need no flag."""


def main(command: str, argv: Sequence[str]) -> int:
    groups = {"": ImitateOptions, "imitation": ImitationSettings, "net": Net}
    grouped = {title: flags_of(kind) for title, kind in groups.items()}
    flags = {name: flag for group in grouped.values() for name, flag in group.items()}
    typed = parse(command, inspect.getdoc(ImitateOptions) or "", grouped, argv)
    given = dict(flat_setting(flags[name], value) for name, value in typed.items())
    if "folder" not in given:
        raise SettingsError("marl imitate needs a folder of games; see marl imitate --help")
    of_net = {name: given.pop(name) for name in ("net", *hints(Net)) if name in given}
    net, out = flat_net(of_net, Net()), given.pop("out", None)

    from marl.cli.output import show
    from marl.imitation.imitate import imitate
    from marl.terminal import number, table

    with fresh_folder("clone") if out is None else contextlib.nullcontext(Path(out)) as folder:
        run = imitate(given.pop("folder"), **given, net=net, out=folder, progress=True)
    last, rows = run.metrics[-1], []
    for name in run.policies:
        own = {key.removeprefix(f"policy/{name}/"): value for key, value in last.items()}
        counts = (f"{own[key]:,.0f}" for key in ("decisions", "held_out_decisions"))
        fit = (number(own.get(key)) for key in ("held_out_loss", "explained_variance"))
        rows.append([name, *counts, f"{own['agreement']:.1%}", *fit])
    headings = ["policy", "decisions", "held out", "agreement", "loss", "explained variance"]
    saved = f"Saved in {folder}. Next: marl eval {shlex.quote(str(folder))}"
    show("", table(headings, rows), "", saved)
    return 0
