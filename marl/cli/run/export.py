"""marl export."""

import shlex

from marl.cli.commands import Export
from marl.cli.output import show
from marl.cli.run.playing import open_player


def run(options: Export) -> int:
    player = open_player(options.run, options)
    out = shlex.quote(str(player.export(options.out, options.policy)))
    name = options.policy or next(iter(player.policies))
    show(f"Wrote {name} to {out}. In onnxruntime it plays as it does in marl.")
    return 0
