"""`parallel`, by which a kernel hands its tasks to the thread pool, and what the pool is made of.

A pool is an array of 64-bit words, and kernels know it by its address.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin

from llm_from_scratch.kernels.simd.language.compiler import Address, intrinsic
from llm_from_scratch.kernels.simd.language.lanes import FEATURES, I8, I32, I64, call

THREADS, RUN = 0, 1  # a pool's first words: how many threads it has, and the address of `run`


def _word(b: Any, pool: Any, index: int) -> Any:
    return b.load(b.gep(b.inttoptr(pool, I64.as_pointer()), [I64(index)]))


@intrinsic(types.int64)
def count_threads(b: Any, pool: Any) -> Any:
    """How many threads a pool has, the caller's included."""
    return _word(b, pool, THREADS)


def call_compiled(b: Any, address: Any, arguments: list[Any]) -> Any:
    """Call a function that numba compiled, and give the place of its result.

    Such a function takes that place first, then one for an exception, which kernels never raise.
    """
    places = [cgutils.alloca_once(b, I64) for _ in range(2)]
    kind = ir.FunctionType(I32, [value.type for value in places + arguments])
    b.call(b.inttoptr(address, kind.as_pointer()), places + arguments)
    return places[0]


@intrinsic(types.void)
def call_at(b: Any, address: Any, *arguments: Any) -> None:
    """Call the compiled function at an address."""
    call_compiled(b, address, list(arguments))


def parallel(pool: int, tasks: int, task: Any, *arguments: Any) -> None:
    """Call the helper task(index, *arguments) for each index below `tasks`, in any order and on any
    of the pool's threads, and return when all have finished. Only a kernel can call this."""
    raise TypeError("parallel runs only in compiled code.")


@infer_global(parallel)
class _Typing(AbstractTemplate):
    def generic(self, arguments: Any, keywords: Any) -> Any:
        task, rest = arguments[2], [types.unliteral(kind) for kind in arguments[3:]]
        task.get_call_type(self.context, (types.int64, *rest), {})
        return signature(types.void, types.int64, types.int64, task, *rest)


@lower_builtin(parallel, types.VarArg(types.Any))
def _lower(context: Any, b: Any, kinds: Any, values: Any) -> Any:
    """The pool takes one kind of function, of an index and an address. So put the arguments in
    memory, and write a function that fetches them from there and calls the task."""
    (pool, tasks, _, *arguments), (task, *rest) = values, kinds.args[2:]
    closure = cgutils.alloca_once_value(b, cgutils.make_anonymous_struct(b, arguments))
    convention = context.call_conv
    kind = convention.get_function_type(types.void, (types.int64, types.int64))
    entry = ir.Function(b.module, kind, b.module.get_unique_name("task"))
    entry.linkage = "internal"

    inner = ir.IRBuilder(entry.append_basic_block())
    index, address = convention.get_arguments(entry)
    fetched = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(address, closure.type)))
    wanted = task.get_call_type(context.typing_context, (types.int64, *rest), {})
    body = context.get_function(task, wanted)
    body(inner, [index, *fetched])
    context.add_linking_libs(getattr(body, "libs", ()))
    convention.return_native_none(inner)

    job = [b.ptrtoint(entry, I64), b.ptrtoint(closure, I64), tasks]
    call_compiled(b, _word(b, pool, RUN), [pool, *job])
    return context.get_dummy_value()


# Words that threads share. All threads see these operations happen in one order.


@intrinsic(types.int64)
def atomic_read(b: Any, p: Address) -> Any:
    return b.load_atomic(p.value, "seq_cst", 8)


@intrinsic(types.void)
def publish(b: Any, p: Address, value: Any) -> None:
    """Write a word. Whoever reads it also sees all that this thread wrote before."""
    b.store_atomic(value, p.value, "release", 8)


@intrinsic(types.int64)
def atomic_add(b: Any, p: Address, amount: Any) -> Any:
    """Add to a word, and give its new value."""
    return b.add(b.atomic_rmw("add", p.value, amount, "seq_cst"), amount)


@intrinsic(types.boolean)
def compare_and_swap(b: Any, p: Address, expected: Any, value: Any) -> Any:
    """Write a word only if it holds what is expected, and say whether it did."""
    return b.extract_value(b.cmpxchg(p.value, expected, value, "seq_cst"), 1)


@intrinsic(types.void)
def fence(b: Any) -> None:
    """Let other threads see this one's writes before it reads anything more."""
    b.fence("seq_cst")


@intrinsic(types.void)
def pause(b: Any) -> None:
    """Wait for some tens of cycles, in a way that leaves the core to its other hardware thread."""
    if "+neon" in FEATURES:
        call(b, "llvm.aarch64.isb", ir.VoidType(), I32(15))
    elif b.module.triple.startswith("x86"):
        call(b, "llvm.x86.sse2.pause", ir.VoidType())


# Python's own locks, which need no GIL, and exist on every system.


@intrinsic(types.int64)
def new_lock(b: Any) -> Any:
    return b.ptrtoint(call(b, "PyThread_allocate_lock", I8.as_pointer()), I64)


@intrinsic(types.void)
def acquire(b: Any, lock: Any) -> None:
    """Sleep until the lock is free, and take it."""
    call(b, "PyThread_acquire_lock", I32, b.inttoptr(lock, I8.as_pointer()), I32(1))


@intrinsic(types.void)
def release(b: Any, lock: Any) -> None:
    call(b, "PyThread_release_lock", ir.VoidType(), b.inttoptr(lock, I8.as_pointer()))
