"""Write a policy's greedy step as ONNX, once onnxruntime has shown that it plays the same."""

import contextlib
import importlib
import json
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch.torch_version import TorchVersion

from marl.data.archive import write_output
from marl.errors import MarlError, SettingsError, StorageError
from marl.policies.exporting.check import MismatchError, check_session, made_up_lives
from marl.policies.exporting.step import GreedyStep
from marl.policies.policy import Policy, runs_own_code
from marl.worlds.mask_forms import Mask, MaskChoice

_OPSET = 18
_OLDEST_TORCH = "2.7"
"""The exporter of 2.6 is known to fail with current releases of onnxscript."""
_EXAMPLE_ROWS = 11


def export(
    policy: Policy | Mapping[str, Policy], path: str | os.PathLike[str], *, mask: Mask | None = None
) -> Path:
    """Write a policy as an ONNX file for any batch size, with its normalisers. Returns the path.

    In: "obs" or "obs.<key>", "mask" and "state". Out: the greedy "action", "probabilities" and
    "next_state". A life's state starts at zeros, and only a policy that remembers has one. If the
    observation holds the mask, "mask" is not needed. `mask` is the one that training was given.
    """
    if isinstance(policy, Mapping):
        if len(policy) != 1:
            raise SettingsError(f"a file holds one policy; pick one of {list(policy)}")
        (policy,) = policy.values()
    if not isinstance(policy, Policy):
        raise SettingsError(f"only a network can be exported, not {policy!r:.100}")
    target = Path(os.path.expanduser(path))
    if target.is_dir() or (target.exists() and target.suffix.lower() != ".onnx"):
        raise StorageError(f"{target} exists and is not an ONNX file; give a name like policy.onnx")
    runtime = _runtime()
    step = GreedyStep(policy.frozen().cpu(), MaskChoice.of(mask)).eval()
    try:
        data = _checked_model(step, runtime)
    except Exception as error:
        raise MarlError(_explanation(error, policy, runtime)) from error
    write_output(target, data)
    return target


def _runtime() -> Any:
    if TorchVersion(torch.__version__) < _OLDEST_TORCH:
        raise MarlError(
            f"export needs torch {_OLDEST_TORCH} or newer, and this is torch {torch.__version__}: "
            "pip install --upgrade torch"
        )
    try:
        importlib.import_module("onnxscript")
        runtime = importlib.import_module("onnxruntime")
    except ImportError as error:
        raise MarlError(
            f"export cannot import a package ({error}): pip install onnxruntime onnxscript"
        ) from None
    runtime.disable_telemetry_events()
    return runtime


def _checked_model(step: GreedyStep, runtime: Any) -> bytes:
    model = _converted(step)
    _describe(model, step)
    if step.masks.is_optional:
        _give_mask_a_default(model.graph, step)
    data: bytes = model.SerializeToString()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    check_session(runtime.InferenceSession(data, options, ["CPUExecutionProvider"]), step)
    return data


def _explanation(error: Exception, policy: Policy, runtime: Any) -> str:
    """The user's code is blamed only if there is some, and a plain built-in policy does export."""
    cause = error.__cause__ or error
    detail = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]:.300}"
    of_machine = isinstance(cause, OSError | MemoryError | ImportError)
    if of_machine or not runs_own_code(policy) or not _plain_policy_exports(runtime):
        packages = ("onnx", "onnxscript", "onnxruntime")
        versions = ", ".join(f"{p} {importlib.import_module(p).__version__}" for p in packages)
        advice = "" if of_machine else ". Upgrading these packages together may help"
        return (
            f"export failed with torch {torch.__version__}, {versions}, so nothing was written. "
            f"{detail}{advice}"
        )
    if isinstance(error, MismatchError):
        return (
            f"{error}, so nothing was written. A network must be pure torch, with no numpy and no "
            "randomness; a policy with an actor of its own must override `greedy` to match"
        )
    return (
        f"torch {torch.__version__} cannot convert {type(policy.network).__name__}, so nothing was "
        "written. Its forward must be pure torch, with no branch on a tensor's values or on the "
        f"number of rows. {detail}"
    )


def _plain_policy_exports(runtime: Any) -> bool:
    plain = Policy(spaces.Box(0, 1, (2,)), spaces.Discrete(2)).frozen()
    try:
        _checked_model(GreedyStep(plain).eval(), runtime)
    except Exception:
        return False
    return True


def _converted(step: GreedyStep) -> Any:
    seen = next(made_up_lives(step, _EXAMPLE_ROWS, np.random.default_rng(0)))
    feed = step.feed(step.policy.make_actor().inputs(seen))
    rows = torch.export.Dim("rows")
    free = tuple({0: rows} | _item_axes(name, feed) for name in feed)
    with _quiet(), _symbolic_len(step):
        program = torch.onnx.export(
            step,
            tuple(map(torch.tensor, feed.values())),
            input_names=step.input_names,
            output_names=step.output_names,
            dynamic_shapes=(free,),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program.model_proto


def _item_axes(name: str, feed: Mapping[str, Any]) -> dict[int, Any]:
    """The axes along which the Sequences that hold this input have their items."""
    return {
        present.ndim - 1: torch.export.Dim.DYNAMIC
        for key, present in feed.items()
        if key.endswith(".present")
        and (name == key or name.startswith(key.removesuffix("present") + "items"))
    }


def _describe(model: Any, step: GreedyStep) -> None:
    observation_space, action_space = step.policy.spaces.description
    facts = {"observation_space": observation_space, "action_space": action_space}
    for key, value in (facts | {"state_size": step.state_size}).items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    # The exporter's notes hold paths and source lines of the machine that it ran on.
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")


def _give_mask_a_default(graph: Any, step: GreedyStep) -> None:
    """In ONNX an input with an initializer may be left out. Ours is one row with no true value."""
    from onnx import helper, numpy_helper

    for node in graph.node:
        node.input[:] = ["mask_by_row" if name == "mask" else name for name in node.input]
    nodes = [
        helper.make_node("Shape", [step.input_names[0]], ["mask_rows"], end=1),
        helper.make_node("Constant", [], ["mask_options"], value_ints=step.masks.widths),
        helper.make_node("Concat", ["mask_rows", "mask_options"], ["mask_shape"], axis=0),
        helper.make_node("Expand", ["mask", "mask_shape"], ["mask_by_row"]),
    ]
    for place, node in enumerate(nodes):
        graph.node.insert(place, node)
    default = np.zeros((1, *step.masks.widths), np.bool_)
    graph.initializer.append(numpy_helper.from_array(default, "mask"))
    (given,) = (given for given in graph.input if given.name == "mask")
    given.type.tensor_type.shape.dim[0].dim_param = "rows_or_1"


@contextlib.contextmanager
def _symbolic_len(step: GreedyStep) -> Iterator[None]:
    """Python's len() must give an int, so a user's len(x) would fix the batch at the example's."""

    def length(value: Any) -> Any:
        return value.shape[0] if isinstance(value, torch.Tensor) else len(value)

    forwards = (getattr(kind, "forward", None) for m in step.modules() for kind in type(m).__mro__)
    scopes = {id(scope): scope for f in forwards if (scope := getattr(f, "__globals__", None))}
    own = [s for s in scopes.values() if "len" not in s and not s["__name__"].startswith("torch.")]
    for scope in own:
        scope["len"] = length
    try:
        yield
    finally:
        for scope in own:
            del scope["len"]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's warnings about its internals. Our check judges the result."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
