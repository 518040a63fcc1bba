"""marl check."""

from marl.cli.commands import Check
from marl.cli.flags import env_args
from marl.cli.output import show_json, stdout_kept_clean
from marl.testing import check_env
from marl.worlds import EnvSource


def run(options: Check) -> int:
    with stdout_kept_clean():
        env = EnvSource(options.env, mask=options.mask) if options.mask else options.env
        report = check_env(env, env_args(options.env_arg), options.ticks, options.seed)
    if options.json:
        show_json(report.to_json())
    else:
        print(report)
    return 0 if report.ok else 1
