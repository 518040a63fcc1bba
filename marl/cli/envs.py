"""marl envs and marl check, which need no run and no torch."""

from marl.cli.commands import Check, Envs
from marl.cli.flags import env_args
from marl.cli.output import show_json, stdout_kept_clean
from marl.errors import SettingsError
from marl.testing import check_env
from marl.worlds import EnvSource, list_envs


def run_envs(options: Envs) -> int:
    with stdout_kept_clean():
        every = list_envs()
    order = ["native", "parallel", "aec", "gymnasium"]
    ids = sorted(every, key=lambda name: order.index(every[name]))
    styles = {name: every[name] for name in ids if options.word.lower() in name.lower()}
    if not styles:
        raise SettingsError(f"no env id contains {options.word!r}")
    if options.json:
        show_json(styles)
        return 0
    width = max(map(len, styles))
    for name, style in styles.items():
        print(f"{name:<{width}}  {style}")
    print('\nENV may also be a module, "package.module:name" or "path/file.py:name".')
    return 0


def run_check(options: Check) -> int:
    with stdout_kept_clean():
        env = EnvSource(options.env, mask=options.mask) if options.mask else options.env
        arguments = env_args(options.env_arg)
        report = check_env(env, arguments, options.ticks, options.seed, timeout=options.timeout)
    if options.json:
        show_json(report.to_json())
    else:
        print(report)
    return 0 if report.ok else 1
