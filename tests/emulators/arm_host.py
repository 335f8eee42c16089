"""Makes numba compile for ARM, and hands each call of what it compiled to arm_guest.c.

LLVM lays the code out in this process's memory, as it would on ARM, and shared_heap.c lets the
guest see all of that memory. So the launchers, the kernels and the thread pool are the real ones.
"""

import ctypes
import json
import os
import platform
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from functools import partial

import llvmlite.binding as llvm
import numpy as np
import torch
from llvmlite.binding import targets
from numba import _dynfunc, types
from numba.core import codegen, cpu
from numba.np.numpy_support import as_dtype

TRIPLE = "aarch64-unknown-linux-gnu"
# The functions that compiled code may call. Any other is this process's, and ends the guest.
LIBRARY = (
    *("malloc", "calloc", "free", "memcpy", "memmove", "memset", "sched_yield"),
    *(name + width for name in ("exp", "log", "log1p", "pow", "tanh") for width in ("", "f")),
    *("PyThread_allocate_lock", "PyThread_acquire_lock", "PyThread_release_lock"),
)


class Guest:
    """The process under QEMU."""

    def __init__(self):
        heap = ctypes.c_int.in_dll(ctypes.CDLL(None), "shared_heap_file").value
        self.folder, self.thread = tempfile.TemporaryDirectory(), threading.local()
        self.address = os.path.join(self.folder.name, "guest")
        with socket.create_server(self.address, family=socket.AF_UNIX) as listener:
            files = heap, listener.fileno()
            command = [*json.loads(os.environ["ARM_GUEST"]), *map(str, files)]
            self.process = subprocess.Popen(command, pass_fds=files, env={})

    def call(self, function, *arguments):
        """Call the code at an address with integers and floats, and return its integer."""
        if not hasattr(self.thread, "connection"):
            self.thread.connection = socket.socket(socket.AF_UNIX)
            self.thread.connection.connect(self.address)
        floats = [x for x in arguments if isinstance(x, float)]
        words = [int(x) % 2**64 for x in arguments if not isinstance(x, float)]
        padded = *floats, *[0] * (8 - len(floats)), *words, *[0] * (64 - len(words))
        self.thread.connection.sendall(struct.pack("Q8d64Q", function, *padded))
        if reply := self.thread.connection.recv(8, socket.MSG_WAITALL):
            return struct.unpack("q", reply)[0]
        print(f"The ARM process ended with {self.process.wait()}.", file=sys.__stderr__, flush=True)
        os._exit(1)

    def find(self, name):
        """The address of one of the guest's functions, or 0."""
        text = ctypes.create_string_buffer(name.encode())
        return self.call(0, ctypes.addressof(text))

    def capabilities(self):
        """What PyTorch would report on the guest's CPU, from the bits that Linux sets for it."""
        first, second = (self.call(self.find("getauxval"), word) for word in (16, 26))
        bits = {"neon": first >> 1, "dot": first >> 20, "i8mm": second >> 13, "bf16": second >> 14}
        return {name: bool(bit & 1) for name, bit in bits.items()}


def flatten(value):
    """A value as numba's machine code takes it."""
    if isinstance(value, tuple):
        return [word for member in value for word in flatten(member)]
    return [0 if value is None or isinstance(value, np.dtype) else value]


def entry_point(guest, address, returns):
    """In place of numba's wrapper, which unpacks Python's arguments and calls the machine code."""
    members = list(returns) if isinstance(returns, types.BaseTuple) else [returns]
    fields = [("", as_dtype(kind)) for kind in members if kind != types.none]

    @ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    def wrapper(closure, arguments, keywords):
        room = np.zeros(64, np.int64)  # for the result, and last for an exception
        places = room.ctypes.data, room[-1:].ctypes.data
        guest.call(address, *places, *flatten(arguments))
        assert not room[-1], "the compiled function raised an exception"
        if not fields:
            return None
        result = np.frombuffer(room, np.dtype(fields, align=True), 1).item()
        return result if isinstance(returns, types.BaseTuple) else result[0]

    return wrapper


def become_arm():
    guest = Guest()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.get_process_triple = targets.get_default_triple = lambda: TRIPLE
    llvm.get_host_cpu_name = lambda: "generic"
    llvm.get_host_cpu_features = lambda: targets.FeatureMap(neon=True)  # LLVM finds little more
    torch.cpu.get_capabilities = guest.capabilities
    platform.machine = lambda: "aarch64"
    library, add_module = {n: guest.find(n) for n in LIBRARY}, codegen.JITCPUCodegen._add_module

    def add_with_library(self, module):
        for name, address in library.items():
            llvm.add_symbol(name, address)
        add_module(self, module)

    def get_executable(context, compiled, function, environment):
        address = compiled.get_pointer_to_function(function.mangled_name)
        wrapper = entry_point(guest, address, function.restype)
        start, module = ctypes.cast(wrapper, ctypes.c_void_p).value, function.lookup_module()
        return _dynfunc.make_function(module, "arm", "", start, environment, (compiled, wrapper))

    def prototype(*kinds, native=ctypes.CFUNCTYPE, **options):
        """Replay compiles a function of its own, and calls it through ctypes."""
        if not sys._getframe(1).f_globals["__name__"].startswith("llm_from_scratch.kernels.simd"):
            return native(*kinds, **options)
        return lambda address: partial(guest.call, address)

    codegen.JITCPUCodegen._add_module = add_with_library
    cpu.CPUContext.get_executable = get_executable
    ctypes.CFUNCTYPE = prototype
