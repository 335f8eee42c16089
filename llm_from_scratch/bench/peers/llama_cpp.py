"""Timing llama.cpp at its best: built for this CPU, at each of its settings, in a bare loop."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from llm_from_scratch.bench.instructions import AVX2_FEATURES, held_to, host_features
from llm_from_scratch.bench.peers.llama_cpp_binding import INSTALL, Context, Model, library
from llm_from_scratch.bench.player import BasePlayer, Tokens
from llm_from_scratch.bench.workload import Stopwatch, Workload
from llm_from_scratch.core.errors import LLMError


class Setting(NamedTuple):
    flash_attention: bool
    repack: bool


# Which is fastest depends on the phase, the file's types and the machine, so all are timed.
SETTINGS = {
    "flash attention": Setting(True, True),
    "no flash attention": Setting(False, True),
    "flash attention, no repacking": Setting(True, False),
    "no flash attention, no repacking": Setting(False, False),
}
# Those that can load each other's KV cache. Without flash attention, its values are transposed.
TEAMS = [[name for name, s in SETTINGS.items() if s.flash_attention == on] for on in (True, False)]

# The instructions that decide llama.cpp's speed: LLVM's name for each, and llama.cpp's.
VECTOR_FEATURES = {
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avxvnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512vnni": "AVX512_VNNI",
    "avx512bf16": "AVX512_BF16",
    "amx-int8": "AMX_INT8",
    "neon": "NEON",
    "dotprod": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}


def native_build() -> tuple[str, str]:
    """The version and the system info of the installed llama.cpp, if it is a fair peer."""
    api = library()
    info = api.llama_print_system_info().decode().strip(" |")
    if held_to() == "avx2":
        require_avx2(info)
    else:
        require_features(info, host_features())
    return f"from llama-cpp-python {api.__version__}", info


def require_features(system_info: str, host: Mapping[str, bool]) -> None:
    built = re.findall(r"(\w+) = 1\b", system_info)
    unused = [name for key, name in VECTOR_FEATURES.items() if host.get(key) and name not in built]
    if unused:
        raise LLMError(
            f"It was built without {', '.join(unused)}, which this CPU has, so it would be too "
            f"easy to beat. It reports: {system_info}. {INSTALL}"
        )


def require_avx2(system_info: str) -> None:
    built = set(re.findall(r"(\w+) = 1\b", system_info)) & {*VECTOR_FEATURES.values()}
    if built != {name for key, name in VECTOR_FEATURES.items() if key in AVX2_FEATURES}:
        raise LLMError(
            f"It was not built for AVX2 alone. It reports: {system_info}. Run `make "
            "llama-cpp-avx2`, or set LLAMA_CPP_LIB_PATH to the lib folder of such a build."
        )


class Player(BasePlayer):
    """llama.cpp, taking turns with this engine."""

    def __init__(
        self, file: Path, workload: Workload, length: int, threads: int, setting: Setting
    ) -> None:
        model = Model(file, setting.repack)
        self.context = Context(model, length, threads, setting.flash_attention)
        self.watch = Stopwatch(model.vocab_size, workload)

    def keep(self, count: int) -> None:
        self.context.keep(count)

    def tokens(self, prompt: list[int], count: int) -> Tokens:
        return self.context.greedy_tokens(prompt, count)

    def save_cache(self, file: Path) -> None:
        self.context.save(file)

    def load_cache(self, file: Path) -> None:
        self.context.load(file)
