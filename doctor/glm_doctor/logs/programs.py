"""Which program an error comes from, where that is not the user's training script."""

from __future__ import annotations

import re

from .errors import LoggedError

NEAR = 5000  # characters above the error
# One that carries another comes before it: Ollama prints llama.cpp's lines, and vLLM can run on an NPU.
PROGRAMS = {
    "Ollama": r"\b[Oo]llama\b|llama runner process|source=\w+\.go:",
    "LM Studio": r"\bLM Studio\b|\.lmstudio",
    "chatglm.cpp": r"\bchatglm[._]cpp\b",
    "llama.cpp": r"\bllama[._]cpp\b|\bllama_(?:model|init|context|new)\w*:|\bllama-(?:server|cli|quantize)\b"
    r"|hf.to.gguf|V cache .{0,40}[Ff]lash",
    "ggml (llama.cpp, Ollama)": r"\b(?:ggml|GGML|gguf)_\w+[:(]",
    "Ascend NPU (CANN)": r"\bNPU (?:function error|out of memory)|\baclnn\w+|\bE[A-Z]\d{4}\b|\bACL_ERROR|\bHCCL\b",
    "SGLang": r"\bsglang[./\\]|\bsglang serve|Scheduler hit an exception",
    "vLLM": r"\bvllm(?:[./\\]| serve|: error)|\bEngineDeadError|\bAsyncEngineDeadError|\bEngineCore\b",
    "mlx-lm": r"\bmlx_lm[./\\]|\[METAL\]",
    "LMDeploy": r"\blmdeploy[./\\ ]|\[TM\]\[",
    "TensorRT-LLM": r"\btensorrt_llm[./\\]|\[TensorRT-LLM\]",
    "Xinference": r"\bxinference[./\\]",
    "FastChat": r"\bfastchat[./\\]",
    "fastllm": r"\b(?:fastllm|FastLLM)\b",
    "KTransformers": r"\bktransformers[./\\]",
}
NATIVE_CRASH = r"(?i)segmentation fault|SIGSEGV|bus error|illegal instruction|core dumped|0xC0000005|-1073741819"
RUST_LIBRARY = re.compile(r"[/\\](tiktoken|tokenizers|safetensors|hf_transfer|hf_xet)[-/\\]")


def failed_program(log: str, error: LoggedError) -> str | None:
    """By the error's own words, or else by its traceback. With no traceback, by the lines above it."""
    if "panicked at" in error.words or "PanicException" in error.words:
        libraries = RUST_LIBRARY.findall(log[max(error.opening - NEAR, 0) : error.end])
        return libraries[-1] if libraries else "Rust"
    if error.frames:
        around = [frame.file for frame in reversed(error.frames)]
    else:
        around = [log[max(error.start - NEAR, 0) : error.start]]
    for text in (error.words, *around):
        for name, marks in PROGRAMS.items():
            if re.search(marks, text):
                return name
    usage = re.match(r"([\w.-]+(?: [a-z]+)?): error: ", error.words)  # as argparse and compilers print it
    return usage[1] if usage else None
