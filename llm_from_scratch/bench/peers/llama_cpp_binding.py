"""llama.cpp, through the C interface that llama-cpp-python exposes. Its Python classes are left
out, so that they cost it no time."""

import ctypes
import os
import sys
from collections.abc import Generator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_from_scratch.core.errors import LLMError

INSTALL = (
    "To build it for this CPU, uninstall any other build and run: CMAKE_ARGS=-DGGML_NATIVE=ON "
    "pip install --no-cache-dir --no-binary llama-cpp-python llama-cpp-python"
)
LOG_ERROR = 4  # in ggml_log_level


def _print_errors(level: int, text: bytes, _: object) -> None:
    if level == LOG_ERROR:
        print(text.decode(errors="replace"), end="", file=sys.stderr)


# llama.cpp keeps only a pointer to this, so it must outlive every call.
ON_LOG = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(_print_errors)


@cache
def library() -> Any:
    try:
        import llama_cpp
    except (ImportError, RuntimeError) as error:  # the second, if its shared library is missing
        raise LLMError(f"llama-cpp-python cannot be imported ({error}). {INSTALL}") from None
    llama_cpp.llama_log_set(ON_LOG, None)
    llama_cpp.llama_backend_init()
    return llama_cpp


def file_type(name: str) -> int:
    """llama.cpp's number for a mix of types, such as Q4_K_M."""
    number = getattr(library(), f"LLAMA_FTYPE_MOSTLY_{name.upper()}", None)
    if number is None:
        raise LLMError(
            f"llama.cpp has no type {name!r}. Choose one such as F16, Q8_0, Q4_0 or Q4_K_M."
        )
    return int(number)


def quantise(source: Path, target: Path, type: str) -> None:
    """What the llama-quantize program does."""
    api = library()
    params = api.llama_model_quantize_default_params()
    params.ftype = file_type(type)
    if api.llama_model_quantize(os.fsencode(source), os.fsencode(target), params):
        raise LLMError(
            f"llama.cpp could not quantise to {type}. Check that the disk has room, or choose a "
            "type that needs no importance matrix, such as Q4_K_M."
        )


class Model:
    """A file's weights, on the CPU. By default llama.cpp repacks them to suit its kernels."""

    def __init__(self, file: Path, repack: bool = True) -> None:
        self.api = api = library()
        params = api.llama_model_default_params()
        params.n_gpu_layers, params.use_extra_bufts = 0, repack
        self.handle = api.llama_model_load_from_file(os.fsencode(file), params)
        if not self.handle:
            raise LLMError(f"llama.cpp cannot load {file}. Try a newer llama-cpp-python.")
        self.vocab_size = int(api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.handle)))

    def close(self) -> None:
        self.api.llama_model_free(self.handle)


class Context:
    """One sequence's KV cache, of `length` tokens. Close it before its model."""

    def __init__(self, model: Model, length: int, threads: int, flash_attention: bool) -> None:
        self.api, self.vocab_size = model.api, model.vocab_size
        params = self.api.llama_context_default_params()
        params.n_ctx = params.n_batch = length  # it still computes 512 tokens at a time
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = int(flash_attention)
        params.op_offload = params.offload_kqv = False  # a GPU build would use its GPU
        self.handle = self.api.llama_init_from_model(model.handle, params)
        if not self.handle:
            raise LLMError(f"llama.cpp cannot make a context of {length:,} tokens. Shorten it.")

    def feed(self, ids: list[int]) -> NDArray[np.float32]:
        """Append tokens. Returns the last one's logits, which the next call overwrites."""
        self._decode(ids, None)
        logits = self.api.llama_get_logits_ith(self.handle, -1)
        return np.ctypeslib.as_array(logits, (self.vocab_size,))

    def all_logits(self, ids: list[int]) -> NDArray[np.float32]:
        """Append tokens. Returns the logits after each, as [tokens, vocabulary]."""
        self._decode(ids, (ctypes.c_int8 * len(ids))(*[1] * len(ids)))
        logits = self.api.llama_get_logits(self.handle)
        return np.ctypeslib.as_array(logits, (len(ids), self.vocab_size)).copy()

    def _decode(self, ids: list[int], wanted: Any) -> None:
        tokens = (self.api.llama_token * len(ids))(*ids)
        batch = self.api.llama_batch_get_one(tokens, len(ids))
        batch.logits = wanted  # a flag for each token, or None for the last alone
        if status := self.api.llama_decode(self.handle, batch):
            raise LLMError(f"llama_decode failed with status {status}. Shorten the workload.")

    def keep(self, count: int) -> None:
        """Forget all but the first `count` tokens."""
        if not self.api.llama_memory_seq_rm(self.api.llama_get_memory(self.handle), 0, count, -1):
            raise LLMError("llama.cpp cannot rewind this model's cache. Set --long-context 0.")

    def save(self, file: Path) -> None:
        """Write the cache, for a context that has the same attention setting."""
        none = (self.api.llama_token * 0)()
        if not self.api.llama_state_seq_save_file(self.handle, os.fsencode(file), 0, none, 0):
            raise LLMError(f"llama.cpp cannot write {file}. Free some disk, or set TMPDIR.")

    def load(self, file: Path) -> None:
        """Replace the cache with one that was saved."""
        none, count = (self.api.llama_token * 1)(), ctypes.c_size_t()
        path = os.fsencode(file)
        if not self.api.llama_state_seq_load_file(self.handle, path, 0, none, 1, count):
            raise LLMError("llama.cpp cannot load a cache that it saved. Set --long-context 0.")

    def greedy_tokens(self, prompt: list[int], count: int) -> Generator[int, None, None]:
        """Continue what the cache holds with a prompt, and then with `count` tokens."""
        for _ in range(count):
            prompt = [int(self.feed(prompt).argmax())]
            yield prompt[0]

    def close(self) -> None:
        self.api.llama_free(self.handle)
