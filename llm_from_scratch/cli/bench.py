"""Time the engine, beside each peer that is installed."""

import argparse
import json
from dataclasses import asdict, replace
from typing import Any

from llm_from_scratch.bench.instructions import hold
from llm_from_scratch.bench.results import Report
from llm_from_scratch.bench.workload import LONG_CONTEXT, ROUNDS, SHORT_PROMPT, Workload
from llm_from_scratch.cli import bench_speculation
from llm_from_scratch.cli.bench_flags import OPTIONS, STRUCTURED_TOKENS, WORKLOAD_FLAGS
from llm_from_scratch.cli.bench_flags import add_arguments as add_arguments
from llm_from_scratch.cli.bench_kernels import run_kernels
from llm_from_scratch.cli.bench_source import converted, open_source
from llm_from_scratch.cli.options import given
from llm_from_scratch.cli.terminal import print_table
from llm_from_scratch.core.errors import LLMError, whole_number

MOST_BUSY = 256


def run(args: argparse.Namespace) -> int:
    with hold(args.cpu):
        return run_held(args)


def run_held(args: argparse.Namespace) -> int:
    if args.structured:
        return run_structured(args)
    if args.speculation:
        return run_speculation(args)
    if stray := given(args, bench_speculation.FLAGS):
        raise LLMError(f"--{min(stray).replace('_', '-')} needs --speculation.")
    if args.busy and (args.http or args.kernels or args.start or args.kl):
        raise LLMError(
            "--busy times prefill and decode. Leave out --http, --kernels, --start and --kl."
        )
    if args.kl:
        return run_accuracy(args)
    if args.start:
        return run_start(args)
    if args.http:
        return run_http(args)
    if args.unruly is not None:
        raise LLMError("--unruly is a load for a server. Add --http.")
    if args.kernels:
        return run_kernels(args)
    if args.tensor_parallel_size not in (None, 1):
        return run_ranks(args)
    report = measure(args)

    from llm_from_scratch.bench.report import heading, table

    if args.json:
        print(json.dumps(asdict(report), indent=2))
    else:
        print(heading(report), end="\n\n")
        print_table(table(report))
        for line in report.notes:
            print(f"\n{line}")
    return 0


def measure(args: argparse.Namespace) -> Report:
    sizes, options = given(args, WORKLOAD_FLAGS), given(args, OPTIONS)
    long_context = whole_number("long_context", sizes.pop("long_context", LONG_CONTEXT), 0)
    workload = Workload(**sizes)
    if not all(1 <= count <= MOST_BUSY for count in args.busy):
        raise LLMError(f"--busy is {args.busy}. Ask for 1 to {MOST_BUSY} processes each time.")
    with_peers, busy = not args.no_peers, sorted(set(args.busy))

    from llm_from_scratch.bench.run import benchmark
    from llm_from_scratch.bench.run_gguf import benchmark_gguf
    from llm_from_scratch.bench.run_openvino import add_openvino

    source, name = open_source(args, options)
    model = source.source
    if not (args.gguf or source.format == "GGUF"):
        if args.long_context:
            raise LLMError("--long-context is for GGUF files. Add --gguf F16, or leave it out.")
        report = benchmark(source, workload, options, with_peers, busy)
    else:
        if args.concurrency:
            raise LLMError("A GGUF file is timed one request at a time. Leave out --concurrency.")
        file, workload = converted(source, args), replace(workload, repeats=args.repeats or ROUNDS)
        report = benchmark_gguf(file, workload, long_context, options, with_peers, busy)
        model = file.source
    if with_peers:
        report = add_openvino(report, source, model, args.gguf or report.ours.dtype, options)
    return replace(report, model=name)


def show(report: Any, as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    else:
        print(report.heading(), end="\n\n")
        print_table(report.table())


def run_start(args: argparse.Namespace) -> int:
    sizes, options = given(args, WORKLOAD_FLAGS), given(args, OPTIONS)
    others = args.http or args.kernels or args.no_peers or args.stand_in or args.unruly is not None
    if others or sizes.keys() - {"repeats"}:
        raise LLMError(
            "--start times a --model that has a tokenizer. Give it only --gguf, --cpu, --repeats, "
            "--json or the engine's flags."
        )
    repeats = Workload(**sizes).repeats

    from llm_from_scratch.bench.start import benchmark_start

    source, name = open_source(args, options)
    show(replace(benchmark_start(converted(source, args), repeats, options), model=name), args.json)
    return 0


def run_speculation(args: argparse.Namespace) -> int:
    others = args.http or args.kernels or args.start or args.kl or args.busy or args.stand_in
    if others or args.unruly is not None or given(args, WORKLOAD_FLAGS):
        raise LLMError(
            "--speculation times a --model that has a chat template. Besides its own flags, give "
            "it only --gguf, --cpu, --no-peers, --json or the engine's flags."
        )
    selection, configs = bench_speculation.choices(args)
    options = given(args, OPTIONS)

    from llm_from_scratch.bench.speculation.run import benchmark_speculation

    source, name = open_source(args, options)
    model = converted(source, args)
    report = benchmark_speculation(model, selection, configs, options, not args.no_peers)
    bench_speculation.show(replace(report, model=name), args.json)
    return 0


def run_structured(args: argparse.Namespace) -> int:
    sizes, options = given(args, WORKLOAD_FLAGS), given(args, OPTIONS)
    others = args.http or args.kernels or args.start or args.kl or args.busy or args.speculation
    unused = sizes.keys() & {"prompt_tokens", "long_context"} or given(
        args, bench_speculation.FLAGS
    )
    if others or unused or args.stand_in or args.no_peers or args.unruly is not None:
        raise LLMError(
            "--structured times a --model that has a chat template. Give it only --decode-tokens, "
            "--concurrency, --repeats, --gguf, --cpu, --json or the engine's flags."
        )
    workload = Workload(**{"decode_tokens": STRUCTURED_TOKENS, "repeats": ROUNDS} | sizes)

    from llm_from_scratch.bench.structured.run import benchmark_structured

    source, name = open_source(args, options)
    report = benchmark_structured(converted(source, args), workload, options)
    show(replace(report, model=name), args.json)
    return 0


def run_ranks(args: argparse.Namespace) -> int:
    sizes, options = given(args, WORKLOAD_FLAGS), given(args, OPTIONS)
    if args.busy or sizes.keys() & {"concurrency", "long_context"}:
        raise LLMError(
            "--tensor-parallel-size times one request beside one rank. Leave out --busy, "
            "--concurrency and --long-context."
        )
    workload = Workload(**{"repeats": ROUNDS} | sizes)

    from llm_from_scratch.bench.ranks import benchmark_ranks

    source, name = open_source(args, options)
    report = benchmark_ranks(converted(source, args), workload, options)
    show(replace(report, model=name), args.json)
    return 0


def run_accuracy(args: argparse.Namespace) -> int:
    others = args.http or args.kernels or args.start or args.no_peers or args.stand_in
    if others or args.unruly is not None or given(args, WORKLOAD_FLAGS) or not args.gguf:
        raise LLMError(
            "--kl needs a safetensors --model that has a tokenizer, and --gguf. Besides those, "
            "give it only --cpu, --json or the engine's flags."
        )
    text, options = args.kl.read_text(encoding="utf-8", errors="replace"), given(args, OPTIONS)

    from llm_from_scratch.bench.accuracy import benchmark_accuracy

    source, name = open_source(args, options)
    report = benchmark_accuracy(source, converted(source, args), text, options)
    show(replace(report, model=name), args.json)
    return 0


def run_http(args: argparse.Namespace) -> int:
    if args.kernels or args.gguf or args.no_peers or args.stand_in:
        raise LLMError(
            "--http times a --model that has a tokenizer. Leave out --kernels, --gguf, --no-peers "
            "and --stand-in."
        )
    sizes = given(args, WORKLOAD_FLAGS)
    if "prompt_tokens" in sizes:
        raise LLMError("--http has short prompts. Leave out --prompt-tokens.")
    if args.unruly is not None and sizes.keys() & {"concurrency", "repeats", "long_context"}:
        raise LLMError(
            "--unruly sends its clients once. Leave out --concurrency, --repeats and "
            "--long-context."
        )
    long_context = whole_number("long_context", sizes.pop("long_context", LONG_CONTEXT), 0)
    workload = Workload(**{"prompt_tokens": SHORT_PROMPT, "repeats": ROUNDS} | sizes)

    from llm_from_scratch.bench.http.serving import benchmark_http
    from llm_from_scratch.bench.http.unruly import benchmark_unruly

    options = given(args, OPTIONS)
    report = (
        benchmark_http(args.model, workload, options, long_context)
        if args.unruly is None
        else benchmark_unruly(args.model, args.unruly, workload, options)
    )
    show(report, args.json)
    return 0
