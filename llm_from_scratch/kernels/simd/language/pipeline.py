"""numba's compiler, made to do each piece of work once.

Left alone, numba optimises a helper three times and turns it into machine code, and does all that
again inside each caller, and each caller's caller. Here a helper stops at LLVM's code, and only the
kernel, with all its helpers linked in, is optimised and becomes machine code.

A compiler of one's own is a documented extension of numba. Most of what it is made of here is not,
so every private name that compiling relies on is in this file.
"""

import gc
import inspect
from typing import Any, ClassVar, NoReturn

from llvmlite import binding as llvm
from numba.core import codegen, ir, types
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.registry import CPUDispatcher
from numba.core.serialize import dumps
from numba.core.typed_passes import IRLegalization, NopythonRewrites
from numba.core.untyped_passes import InlineClosureLikes, ReconstructSSA


class KernelLibrary(codegen.JITCodeLibrary):
    """The LLVM code of a kernel and its helpers."""

    def _optimize_functions(self, module: Any) -> None:
        """Only move variables out of memory, which leaves a tenth as much to copy and link."""
        module.data_layout = self._codegen._data_layout
        passes, builder = llvm.create_new_module_pass_manager(), self._codegen._pass_builder()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class HelperLibrary(KernelLibrary):
    """The LLVM code of a helper, which is only ever linked into its callers."""

    def finalize(self) -> None:
        self._finalized = True

    def _get_module_for_linking(self) -> Any:
        """The helper with all that it calls, each once. A caller drops what it does not use."""
        helpers, others = [self], {}
        for helper in helpers:
            for library in helper._linking_libraries:
                if not isinstance(library, HelperLibrary):
                    others[library] = library._get_module_for_linking()
                elif library not in helpers:
                    helpers.append(library)
        module = self._final_module.clone()
        for part in [helper._final_module for helper in helpers[1:]] + list(others.values()):
            module.link_in(part, preserve=True)
        for function in module.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                function.linkage = "linkonce_odr"
        return module


@register_pass(mutates_CFG=False, analysis_only=False)
class WidenCounters(FunctionPass):
    """Type a variable that starts at a constant and then changes as an integer from the outset.

    numba would first take it for that constant, and compile each helper that it is passed to twice.
    """

    _name = "widen_counters"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        blocks = state.func_ir.blocks.values()
        values = {a.target.name: a.value for block in blocks for a in block.find_insts(ir.Assign)}
        for phi in values.values():
            for value in phi.incoming_values if getattr(phi, "op", None) == "phi" else ():
                while isinstance(value, ir.Var):
                    value = values.get(value.name)
                if isinstance(value, ir.Const) and type(value.value) is int:
                    value.use_literal_type = False
        return True


@register_pass(mutates_CFG=False, analysis_only=True)
class MarkLastUses(IRLegalization):
    """numba clears each variable after its last use. Only those that count references need that."""

    _name = "mark_last_uses"

    def run_pass(self, state: Any) -> bool:
        models = map(state.targetctx.data_model_manager.lookup, set(state.typemap.values()))
        counted = any(model.contains_nrt_meminfo() for model in models)
        return (counted or state.func_ir.is_generator) and bool(super().run_pass(state))


class Typing:
    """numba's rules of typing, with a memory. For each `+`, they try dozens that are for arrays."""

    known: ClassVar[dict[Any, Any]] = {}

    def __init__(self, rules: Any) -> None:
        self._rules = rules

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rules, name)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if keywords or not isinstance(function, types.Function):
            return self._rules.resolve_function_type(function, arguments, keywords)
        call = function, *arguments
        if call not in self.known:
            self.known[call] = self._rules.resolve_function_type(function, arguments, keywords)
        return self.known[call]


def _with_room(work: Any, argument: Any) -> Any:
    """Python keeps its stack in chunks of 16 kB, and maps and unmaps one for every call that
    crosses a chunk's end. A large frame starts a chunk with as much again to spare."""
    return work(argument)


_with_room.__code__ = _with_room.__code__.replace(co_stacksize=2**14)


class KernelCompiler(CompilerBase):
    """From a kernel's Python to machine code."""

    library = KernelLibrary

    def define_pipelines(self) -> list[Any]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(WidenCounters, ReconstructSSA)
        needless = [NopythonRewrites]  # they fuse expressions of arrays
        if not any(map(inspect.iscode, self.state.func_id.code.co_consts)):
            needless.append(InlineClosureLikes)
        passes.passes = [
            (MarkLastUses if each is IRLegalization else each, description)
            for each, description in passes.passes
            if each not in needless
        ]
        passes.finalize()
        return [passes]

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        self.state.typingctx = Typing(self.state.typingctx)
        collecting = gc.isenabled()
        gc.disable()  # each full collection would walk through all of PyTorch's objects
        try:
            return _with_room(super().compile_extra, function)
        finally:
            if collecting:
                gc.enable()


class HelperCompiler(KernelCompiler):
    """From a helper's Python to LLVM code, which any function that numba compiles can call."""

    library = HelperLibrary

    def compile_extra(self, function: Any) -> Any:
        self.state.flags.no_compile = True
        compiled = super().compile_extra(function)
        library = compiled.library
        if any(each.name == "numba_gil_ensure" for each in library._final_module.functions):
            # It calls Python, as `print` does, through a variable that only machine code can hold.
            KernelLibrary.finalize(library)
            library.codegen.set_env(compiled.fndesc.env_name, compiled.environment)
        return compiled


class Helper(CPUDispatcher):
    """A function that is compiled for each set of types that compiled code calls it on."""

    def __init__(self, function: Any, **options: Any) -> None:
        options |= {"nopython": True, "no_cpython_wrapper": True}
        super().__init__(function, targetoptions=options, pipeline_class=HelperCompiler)

    def add_overload(self, compiled: Any) -> None:
        key = object()  # numba knows a function by its entry point from Python, and there is none
        self.targetctx.insert_user_function(key, compiled.fndesc, [compiled.library])
        self.overloads[tuple(compiled.signature.args)] = compiled._replace(entry_point=key)

    def __call__(self, *arguments: Any) -> NoReturn:
        raise TypeError(f"{self.__name__} is a helper. Call it from a kernel, or from numba.njit.")


def compile_in_fork(kernel: Any, signature: Any) -> bytes:
    """A kernel's machine code, in the form that `KernelCache.adopt` takes."""
    for lock in global_compiler_lock._lock, llvm.ffi.lib._lock._lock:
        if not lock.acquire(blocking=False):
            raise RuntimeError("Another thread was in the compiler when this process was forked.")
    compiled = kernel._compiler.compile(signature, None)
    if compiled.library.has_dynamic_globals:
        raise RuntimeError("The code holds addresses that mean nothing in another process.")
    return bytes(dumps(compiled._reduce()))
