"""Addresses that the site once had, and where each leads now."""

MOVED_PAGES = {
    "01_loading_weights": "02_loading_weights",
    "02_embeddings": "03_embeddings",
    "03_rms_norm": "04_rms_norm",
    "04_matrix_products": "05_matrix_products",
    "05_rope": "06_rope",
    "06_attention": "07_attention",
    "07_feed_forward": "08_feed_forward",
    "08_online_softmax": "10_online_softmax",
    "09_sampling": "11_sampling",
    "10_kv_cache": "12_kv_cache",
    "11_batching": "13_batching",
    "12_paged_attention": "14_paged_attention",
    "13_fusion": "17_fusion",
    "14_llama": "19_llama",
}

MOVED_SECTIONS = {
    "docs/architecture": {"#layers": "#the-core"},
    "docs/command": {
        "#a-file-of-prompts": "prompt-files.html",
        "#bench": "benchmarking.html",
        "#gguf-files-beside-llama-cpp": "benchmarking.html#gguf-files-beside-llama-cpp",
        "#the-cost-of-http": "benchmarking.html#the-cost-of-http",
        "#kernel-timings": "benchmarking.html#kernel-timings",
        "#doctor": "diagnostics.html#doctor",
        "#gpu-check": "diagnostics.html#gpu-check",
    },
    "docs/models": {
        "#naming-a-model": "loading.html#naming-a-model",
        "#what-loads-and-what-is-refused": "loading.html#what-loads-and-what-is-refused",
        "#gguf-files": "gguf.html",
        "#quantising-at-load": "gguf.html#quantising-at-load",
        "#downloads-gated-models-and-working-offline": (
            "loading.html#downloads-gated-models-and-working-offline"
        ),
        "#tokenizers": "tokenizers.html",
        "#from-a-gguf-file": "tokenizers.html#from-a-gguf-file",
        "#chat-templates": "tokenizers.html#chat-templates",
        "#adding-a-family": "contributing.html#a-family",
    },
}
