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

from marl.data.archive import write_atomically, writing
from marl.errors import MarlError, SettingsError, StorageError
from marl.policies.exporting.check import check_session, made_up_lives
from marl.policies.exporting.step import GreedyStep
from marl.policies.policy import Policy

_OPSET = 18
_EXAMPLE_ROWS = 11


def export(policy: Policy | Mapping[str, Policy], path: str | os.PathLike[str]) -> Path:
    """Write a policy as an ONNX file for any batch size, with its normalisers. Returns the path.

    In: "obs" or "obs.<key>", "mask" and "state". Out: the greedy "action", "probabilities" and
    "next_state". A life's state starts at zeros, and only a policy that remembers has one.
    """
    if isinstance(policy, Mapping):
        if len(policy) != 1:
            raise SettingsError(f"a file holds one policy; pick one of {list(policy)}")
        (policy,) = policy.values()
    if not isinstance(policy, Policy):
        raise SettingsError(f"only a network can be exported, not {policy!r:.100}")
    target = Path(path)
    if target.is_dir() or (target.exists() and target.suffix.lower() != ".onnx"):
        raise StorageError(f"{target} exists and is not an ONNX file; give a name like policy.onnx")
    runtime = _runtime()
    step = GreedyStep(policy.frozen().cpu()).eval()
    model = _converted(step)
    _describe(model, step)
    data, options = model.SerializeToString(), runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    with _explained(step, "onnxruntime cannot run"):
        check_session(runtime.InferenceSession(data, options, ["CPUExecutionProvider"]), step)
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(target, data)
    return target


def _runtime() -> Any:
    try:
        importlib.import_module("onnxscript")
        runtime = importlib.import_module("onnxruntime")
    except ModuleNotFoundError as error:
        raise MarlError(
            f"export needs the package {error.name}: pip install onnxruntime onnxscript"
        ) from None
    runtime.disable_telemetry_events()
    return runtime


def _converted(step: GreedyStep) -> Any:
    seen = next(made_up_lives(step.policy, _EXAMPLE_ROWS, np.random.default_rng(0)))
    feed = step.feed(step.policy.make_actor().inputs(seen))
    rows = torch.export.Dim("rows")
    free = tuple({0: rows} | _item_axes(name, feed) for name in feed)
    with _explained(step, "torch cannot convert"), _quiet(), _symbolic_len(step):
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


@contextlib.contextmanager
def _explained(step: GreedyStep, failure: str) -> Iterator[None]:
    try:
        yield
    except MarlError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        raise MarlError(
            f"{failure} {type(step.policy.network).__name__}, so nothing was written. Its forward "
            "must be pure torch, with no branch on a tensor's values or on the number of rows. "
            f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]:.300}"
        ) from error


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
    """The exporter tells of its own insides. The check says whether the result is right."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
