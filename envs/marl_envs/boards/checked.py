"""A numba pipeline for a game's rules, under which a mistake raises an error.

numba's `boundscheck` covers one function and not its callees, nor `array.flat[index]`. Without the
checks here, a wrong index would overwrite the neighbouring world, and an endless recursion would
kill the interpreter. Callees are compiled again as checked copies; the originals stay as they are.
"""

# mypy: allow-untyped-calls

import ctypes
import hashlib
import random
import sys
from enum import Enum
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Final
from weakref import WeakKeyDictionary

import numba
import numpy as np
from llvmlite import binding
from numba import types
from numba.core import cgutils, compiler, compiler_machinery, ir, ir_utils, lowering, typed_passes
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target
from numba.core.untyped_passes import MakeFunctionToJitFunction
from numba.extending import overload

from marl_envs.fingerprint import is_extension, is_library_code

_STACK_BYTES: Final = 2**20 if sys.platform == "win32" else 2**22
"""What a recursion may use: about half of a thread's stack."""
_COPIES: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

recursion_start: Final = ctypes.c_ssize_t(0)
"""The stack address at the outermost recursive call, or 0. Set it to 0 after a rule has raised."""
binding.add_symbol("marl_recursion_start", ctypes.addressof(recursion_start))


class ForbiddenCall(Exception):
    """The text completes "the function ..."."""


def _checked_copy(value: Any) -> Any:
    """What checked code uses in place of a global or closed-over value."""
    if _is_random(value):
        raise ForbiddenCall(
            "draws random numbers, but a BoardGame has no chance. Write a game with dice or a "
            "random start as a PettingZoo AECEnv, or let the players' first moves set up the board"
        )
    if type(value) is tuple:
        return tuple(map(_checked_copy, value))
    if not callable(value) or _is_harmless(value):
        return value
    if not isinstance(value, Dispatcher | FunctionType):
        raise _uncheckable(value)
    if value not in _COPIES:
        (_copy_dispatcher if isinstance(value, Dispatcher) else _copy_overloads)(value)
    return _COPIES[value]


def _is_random(value: Any) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    generators = random.Random | np.random.RandomState | np.random.Generator
    return f"{module}.".startswith(("random.", "numpy.random.")) or isinstance(
        getattr(value, "__self__", value), generators
    )


def _is_harmless(function: Any) -> bool:
    return (
        is_library_code(function)
        or isinstance(function, types.Type | np.ufunc)
        or (isinstance(function, type) and issubclass(function, tuple | Enum | BaseException))
        or hasattr(function, "_defn")  # An intrinsic, such as a count of bits.
    )


def _uncheckable(function: Any) -> ForbiddenCall:
    return ForbiddenCall(
        f"calls {function}, whose indices cannot be checked. Make that a @numba.njit function"
    )


def _with_checks(options: dict[str, Any]) -> Any:
    # Inlined code would skip the passes below, and parallel loops raise no errors.
    kept = {name: options[name] for name in options.keys() - {"inline", "parallel", "nopython"}}
    return kept | CHECKS


def _copy_dispatcher(original: Any) -> None:
    options = _with_checks(original.targetoptions)
    # Stored before it is compiled, so that a recursion finds it.
    copy = _COPIES[original] = numba.njit(locals=original.locals, **options)(original.py_func)
    if not original._can_compile:
        try:
            for signature in original.nopython_signatures:
                copy.compile(signature)
        except BaseException:
            del _COPIES[original]
            raise
        copy.disable_compile()


def _copy_overloads(original: Any) -> None:
    """For `helper`, `register_jitable` and `overload`. numba refuses any other plain function."""

    def copy() -> None: ...

    context = cpu_target.typing_context
    templates = getattr(context._lookup_global(original), "templates", ())
    for template in templates:
        if not hasattr(template, "_overload_func"):
            raise _uncheckable(original)
        options = {"strict": False, "prefer_literal": template.prefer_literal}
        overload(copy, _with_checks(template._jit_options), **options)(template._overload_func)
    context.refresh()
    _COPIES[original] = copy if templates else original


def _constant(function: Any, value: Any) -> Any:
    """The value of a global, a closed-over name or a module's attribute, or else None."""
    if isinstance(value, ir.Global | ir.FreeVar):
        return value.value
    if isinstance(value, ir.Expr) and value.op == "getattr":
        owner = _constant(function, ir_utils.guard(ir_utils.get_definition, function, value.value))
        return getattr(owner, value.attr, None) if isinstance(owner, ModuleType) else None
    return None


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _CallCheckedCopies(compiler_machinery.FunctionPass):
    _name = "marl_call_checked_copies"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        function = state.func_ir
        for block in function.blocks.values():
            for assign in block.find_insts(ir.Assign):
                value = _constant(function, assign.value)
                if (copy := _checked_copy(value)) is not value:
                    name = getattr(value, "__name__", assign.target.name)
                    assign.value = ir.Global(name, copy, assign.loc)
        function._definitions = ir_utils.build_definitions(function.blocks)
        return True


class _CheckingLower(lowering.Lower):
    def lower_call(self, resty: Any, expr: Any) -> Any:
        callee = self.typeof(expr.func.name)
        if isinstance(callee, types.RecursiveCall):
            return self._lower_recursion(resty, expr)
        # Callees that come as no global: a default argument, a user's method, `numba.objmode`.
        if isinstance(callee, types.Dispatcher) and callee.dispatcher not in _COPIES.values():
            raise _uncheckable(callee.dispatcher)
        if isinstance(callee, types.BoundFunction) and is_extension(callee.template):
            raise _uncheckable(callee)
        return super().lower_call(resty, expr)

    def _lower_recursion(self, resty: Any, expr: Any) -> Any:
        builder, word = self.builder, cgutils.intp_t
        start = self.module.globals.get("marl_recursion_start")
        start = start or cgutils.add_global_variable(self.module, word, "marl_recursion_start")
        here, outer = (
            builder.ptrtoint(cgutils.alloca_once(builder, word), word),
            builder.load(start),
        )
        first = builder.select(cgutils.is_null(builder, outer), here, outer)
        used = builder.sub(first, here)
        with cgutils.if_unlikely(builder, builder.icmp_signed(">", used, word(_STACK_BYTES))):
            message = f"the recursion in {self.fndesc.qualname}() is endless, or too deep"
            self.call_conv.return_user_exc(builder, RecursionError, (message,))
        builder.store(first, start)
        result = super().lower_call(resty, expr)
        builder.store(outer, start)
        return result

    def lower_getitem(self, resty: Any, expr: Any, value: Any, index: Any, signature: Any) -> Any:
        self._check_flat_index(value, index)
        return super().lower_getitem(resty, expr, value, index, signature)

    def lower_setitem(self, target: Any, index: Any, value: Any, signature: Any) -> Any:
        self._check_flat_index(target, index)
        return super().lower_setitem(target, index, value, signature)

    def _check_flat_index(self, flat: Any, index: Any) -> None:
        """A negative one is refused too, since numba does not count it from the end."""
        kind, context, builder = self.typeof(flat.name), self.context, self.builder
        if isinstance(kind, types.NumpyFlatType):
            size = context.get_function(len, types.intp(kind))(builder, [self.loadvar(flat.name)])
            at = context.cast(
                builder, self.loadvar(index.name), self.typeof(index.name), types.intp
            )
            cgutils.do_boundscheck(context, builder, at, size)


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _CheckingLowering(typed_passes.NativeLowering):
    _name = "marl_checking_lowering"
    lowering_class = _CheckingLower


class _CheckingCompiler(compiler.CompilerBase):
    digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
    """Stands for this pipeline in the kernel cache."""

    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [
            (_CheckingLowering if step is typed_passes.NativeLowering else step, description)
            for step, description in manager.passes
        ]
        manager.add_pass_after(_CallCheckedCopies, MakeFunctionToJitFunction)
        manager.finalize()
        return [manager]


CHECKS: Final[dict[str, Any]] = {"boundscheck": True, "pipeline_class": _CheckingCompiler}
"""Options for `kernel`."""
