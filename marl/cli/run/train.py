"""marl train and marl league."""

import contextlib
import dataclasses
import io
import itertools
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import marl
from marl.cli.output import stdout_kept_clean
from marl.cli.plan import Plan
from marl.data.archive import writing
from marl.errors import MarlError, SettingsError
from marl.runs.config_file import config_text
from marl.runs.run_config import RunConfig
from marl.runs.run_folder import check_unused


def run(plan: Plan) -> int:
    if plan.print_only:
        _print_config(plan)
        return 0
    if plan.out is not None:
        check_unused(plan.out)

    from marl.worlds import EnvSource

    # A mistyped env is refused before the wait for torch.
    run_config = plan.run_config
    source = EnvSource(run_config.env, run_config.env_args, run_config.mask)

    from marl.cli.session import drive
    from marl.distributed.ranks import torchrun_size

    if torchrun_size() > 1 and plan.out is None:
        raise SettingsError("under torchrun, give --out, so that the ranks agree on a folder")
    run_config, choice = _with_method(plan)
    with (
        contextlib.nullcontext(plan.out) if plan.out else _fresh_folder(source.name) as out,
        _trainer(dataclasses.replace(run_config, env=source), out, plan) as trainer,
    ):
        trainer._chosen_method = choice
        return drive(trainer, out)


def _with_method(plan: Plan) -> tuple[RunConfig, str]:
    if not plan.choose_method:
        return plan.run_config, ""
    from marl.league.defaults import with_default_method

    return with_default_method(plan.run_config, plan.given)


def _print_config(plan: Plan) -> None:
    run_config = plan.run_config
    try:
        with stdout_kept_clean():
            run_config, _ = _with_method(plan)
    except MarlError as error:
        warnings.warn(f"this shows PPO, as no method can be chosen: {error}", stacklevel=1)
    text = config_text(run_config)
    if plan.choose_workers:  # Given back, the file must leave that choice open too.
        text = re.sub(r"(?m)^workers = 0\n", "", text, count=1)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # As TOML is, in any locale.
    print(text, end="")


def _trainer(run_config: RunConfig, out: Path, plan: Plan) -> "marl.Trainer":
    settings: dict[str, Any] = dataclasses.asdict(run_config.run)
    if plan.choose_workers:
        del settings["workers"]
    settings |= {name: getattr(run_config, name) for name in ("net", "teams", "env_args", "mask")}
    if run_config.league is None:
        return marl.Trainer(
            run_config.env, run_config.algo, assign=run_config.assign, out=out, **settings
        )
    settings |= dataclasses.asdict(run_config.league)
    return marl.League(
        run_config.env, run_config.algo, matchmaking=run_config.matchmaking, out=out, **settings
    )


@contextlib.contextmanager
def _fresh_folder(env: str) -> Iterator[Path]:
    """Made at once, so that runs started together differ, and removed if it stays empty."""
    stem = re.sub(r"[^\w-]+", "-", re.split(r"[/\\]", env)[-1]).strip("-")[-60:] or "run"
    parent = Path("runs")
    had_parent = parent.exists()
    with writing(parent):
        parent.mkdir(exist_ok=True)
        for count in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                (folder := parent / f"{stem}-{count}").mkdir()
                break
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()
            if not had_parent:
                parent.rmdir()
