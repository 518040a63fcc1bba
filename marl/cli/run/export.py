"""marl export."""

import shlex
from pathlib import Path

from marl.cli.commands import Export
from marl.cli.output import show
from marl.cli.own_code import own_net, warn_if_unused
from marl.errors import SettingsError
from marl.policies.exporting.onnx_file import export
from marl.policies.serialization import policy_from_tree
from marl.runs.checkpoint_files import BEST
from marl.runs.stored_players import networks_at
from marl.settings.base import suggestion
from marl.settings.encoding import import_own_code


def run(options: Export) -> int:
    folder = Path(options.run).expanduser()
    trees, _ = networks_at(folder / BEST if options.checkpoint == "best" else folder)
    name = options.policy or next(iter(trees), "")
    if name not in trees or (options.policy is None and len(trees) > 1):
        hint = suggestion(name, trees) if options.policy else ""
        raise SettingsError(
            f"{folder} has the networks {list(trees)}; name one with --policy{hint}"
        )
    # One default name for several networks would write each over the last.
    if options.out is None and (len(trees) > 1 or not (folder / "checkpoints").is_dir()):
        raise SettingsError("give --out, as in --out policy.onnx")
    import_own_code(trees[name])
    net = own_net(options.net) if options.net else None
    policy = policy_from_tree(trees[name], name, net)
    warn_if_unused(net, [policy.net], folder)
    out = Path(options.out).expanduser() if options.out else folder / "policy.onnx"
    export(policy, out)
    show(f"Wrote {name} to {shlex.quote(str(out))}. In onnxruntime it plays as it does in marl.")
    return 0
