"""How Python becomes machine code here: `kernel`, `helper` and `intrinsic`."""

import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from numba import types
from numba.core import event
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin

from llm_from_scratch.kernels.recording import recordable
from llm_from_scratch.kernels.simd.language.pipeline import Helper, KernelCompiler
from llm_from_scratch.kernels.simd.runtime.kernel_cache import KernelCache, cache_folder

logger = logging.getLogger("llm_from_scratch")

OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}  # "numpy": division is not checked
CACHE_FOLDER = cache_folder()
BACK_END = "llm_from_scratch.kernels.simd"


def kernel(function: Callable[..., Any]) -> Any:
    """A function that Python calls. It is compiled on first use, and kept on disk.

    It runs without the GIL, and its arguments are numbers, dtypes and tuples of those.
    """
    compiled = numba.njit(function, nogil=True, pipeline_class=KernelCompiler, **OPTIONS)
    compiled.cache = compiled._cache = KernelCache(function, CACHE_FOLDER)
    return recordable(compiled)


def helper(function: Callable[..., Any]) -> Any:
    """A function that only kernels call."""
    return Helper(function, **OPTIONS)


class Address(NamedTuple):
    """A pointer as an intrinsic receives it. LLVM's own pointers do not know what they point to."""

    value: Any
    dtype: Any


def intrinsic(
    returns: Any, operator: Any = None, *operands: Any
) -> Callable[[Callable[..., Any]], Any]:
    """Teach numba a function, or an operator on some types of operand, by writing its LLVM code.

    The definition takes LLVM's builder and the arguments; kernels pass only the arguments.
    `returns` is the result's type, or a function that finds it from the arguments' types.
    """

    def define(write: Callable[..., Any]) -> Any:
        def find_type(self: Any, arguments: Any, keywords: Any) -> Any:
            if not all(map(isinstance, arguments, operands)):
                return None
            result = returns if isinstance(returns, types.Type) else returns(*arguments)
            return signature(result, *arguments)

        def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
            def operand(value: Any, kind: Any) -> Any:
                if isinstance(kind, types.CPointer):
                    return Address(value, kind.dtype)
                if isinstance(kind, types.IntegerLiteral):
                    return context.get_constant(types.int64, kind.literal_value)
                if isinstance(kind, types.Integer):
                    return context.cast(builder, value, kind, types.int64)
                if isinstance(kind, types.Float):
                    return context.cast(builder, value, kind, types.float32)
                return kind.dtype if isinstance(kind, types.DTypeSpec) else value

            result = write(builder, *map(operand, values, call.args))
            return context.get_dummy_value() if call.return_type == types.void else result

        name = operator or write
        members = {"key": name, "generic": find_type, "prefer_literal": True}
        infer_global(name, types.Function(type("Intrinsic", (AbstractTemplate,), members)))
        lower_builtin(name, *operands or [types.VarArg(types.Any)])(lower)
        return write

    return define


class CompileNotice(event.Listener):
    """Explains the wait, the first time that a kernel is not found on disk."""

    given = False

    def on_start(self, compilation: Any) -> None:
        if compilation.data["dispatcher"].__module__.startswith(BACK_END):
            self.give()

    def give(self) -> None:
        if not self.given:
            self.given = True
            if CACHE_FOLDER and os.access(CACHE_FOLDER, os.W_OK):
                logger.info("Compiling the CPU kernels. Later starts will find them on disk.")
            else:
                logger.info("Compiling the CPU kernels. To keep them, set NUMBA_CACHE_DIR.")

    def on_end(self, compilation: Any) -> None:
        pass


NOTICE = CompileNotice()
event.register("numba:compile", NOTICE)
