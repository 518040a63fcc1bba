"""marl envs, marl check and marl report, which need no torch."""

from marl import testing
from marl.cli.commands import Check, Envs, Report
from marl.cli.flags import env_args
from marl.cli.output import show, show_json, stdout_kept_clean
from marl.errors import SettingsError
from marl.terminal import table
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
        settings = options.pick("ticks", "seed", "timeout")
        report = testing.check_env(env, env_args(options.env_arg), **settings)
    if options.json:
        show_json(report.to_json())
    else:
        print(report)
    return 0 if report.ok else 1


def run_report(options: Report) -> int:
    from marl.report.page import report_on  # matplotlib is slow to load.
    from marl.report.verdict import text_tables

    runs, out, save = options.runs, options.out or None, options.save or None
    page, comparison = report_on(runs, out, save, options.metric, options.minimise, options.x)
    if comparison is not None:
        for title, (head, rows) in text_tables(comparison).items():
            show(title, table(head, rows, names=len(head)), "")
        show(*comparison.caveats)
    show(f"Wrote {page}" + (f", and figures and tables in {save}" if save else ""))
    return 0
