"""The flags of `bench`."""

import argparse
from dataclasses import fields
from pathlib import Path

from llm_from_scratch.bench.workload import LONG_CONTEXT, ROUNDS, Workload
from llm_from_scratch.cli import bench_speculation
from llm_from_scratch.cli.options import ENGINE_FLAGS, add_flags, add_model_flag, whole

STRUCTURED_TOKENS = 160  # about as many as a whole reply has

# A prefix found in the cache would flatter prefill, so the benchmark decides when there is one.
# Random prompts say nothing of speculation, which has a benchmark of its own.
OPTIONS = {
    name: spec
    for name, spec in ENGINE_FLAGS.items()
    if name not in ("enable_prefix_caching", "speculative_config")
}
WORKLOAD_FLAGS = {
    size.name: whole(f"{size.metadata['meaning']} (default: {size.default})")
    for size in fields(Workload)
}
WORKLOAD_FLAGS["repeats"]["help"] += (
    f"; for GGUF, --http, --structured and --tensor-parallel-size, rounds (default: {ROUNDS})"
)
WORKLOAD_FLAGS["decode_tokens"]["help"] += f"; for --structured, the most ({STRUCTURED_TOKENS})"
WORKLOAD_FLAGS["long_context"] = whole(
    "for GGUF, time again after this many tokens; for --http, time /health during a prompt of "
    f"this many; 0 for never (default: {LONG_CONTEXT})"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    add_model_flag(source)
    source.add_argument(
        "--stand-in",
        metavar="NAME",
        help="random weights in a real model's shape, written once: llama-3.2-1b (2.47 GB), "
        "lfm2-350m (709 MB), gemma-3-1b (2 GB), qwen3.5-0.8b (1.5 GB), moe-3b (6.6 GB) or tiny",
    )
    parser.add_argument(
        "--gguf",
        metavar="TYPE",
        type=str.upper,
        help="convert the model, once, to a GGUF file of a type such as F16, Q8_0, Q4_0 or "
        "Q4_K_M, and time that beside llama.cpp",
    )
    parser.add_argument(
        "--kernels",
        action="store_true",
        help="time each Triton kernel beside PyTorch, at Llama 3.2 1B's shape; needs a GPU",
    )
    parser.add_argument(
        "--http",
        action="store_true",
        help="time concurrent clients of a server process beside the same load on LLM.generate",
    )
    parser.add_argument(
        "--unruly",
        nargs="?",
        const=200,
        **whole("with --http: N clients (200) hang up, stall, idle and send oversized prompts"),
    )
    parser.add_argument(
        "--busy",
        nargs="+",
        default=[],
        **whole("time prefill and decode beside N processes that never sleep, for each N"),
    )
    parser.add_argument(
        "--start",
        action="store_true",
        help="time `generate` from its launch to its first token, with no compiled kernels on "
        "disk and then with them",
    )
    parser.add_argument(
        "--kl",
        type=Path,
        metavar="FILE",
        help="with --gguf: compare this engine's accuracy with llama.cpp's on the start of a text",
    )
    parser.add_argument(
        "--speculation",
        action="store_true",
        help="time speculative decoding beside plain decode, on chat prompts of four kinds",
    )
    parser.add_argument(
        "--structured",
        action="store_true",
        help="time decode that is constrained to a JSON Schema beside free decode",
    )
    parser.add_argument(
        "--cpu",
        choices=["native", "avx2"],
        default="native",
        help="the instructions that this engine and its peers may use (default: %(default)s)",
    )
    parser.add_argument("--no-peers", action="store_true", help="time this engine alone")
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")
    add_flags(parser, "workload", WORKLOAD_FLAGS)
    add_flags(parser, "with --speculation", bench_speculation.FLAGS)
    add_flags(parser, "engine", OPTIONS)
