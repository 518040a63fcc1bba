"""marl envs."""

from marl.cli.commands import Envs
from marl.cli.output import show_json, stdout_kept_clean
from marl.errors import SettingsError
from marl.worlds import list_envs


def run(options: Envs) -> int:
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
