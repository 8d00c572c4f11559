"""The names of the libraries that we look for."""

from glm_doctor_fixes.libraries import COMPANIONS as COMPANIONS

LIBRARIES = ("torch", "transformers", "accelerate", "peft", "bitsandbytes")
TOKENIZER_LIBRARIES = ("sentencepiece", "tiktoken", "icetk")
SUPPORTING = ("huggingface_hub", "tokenizers", "safetensors", "numpy")
OTHERS = (
    *("llamafactory", "ms_swift"),
    *("protobuf", "setuptools", "scipy", "triton", "triton-windows", "numba", "glm-doctor", "torch_npu"),
    *("torchvision", "torchaudio", "torchao", "flash_attn", "deepspeed", "cpm_kernels", "lmdeploy"),
)
THIRD_PARTY = (
    *LIBRARIES,
    *SUPPORTING,
    *TOKENIZER_LIBRARIES,
    "regex",
    "tqdm",
    "yaml",
    "packaging",
    "filelock",
    "psutil",
)
# An empty file of each of these names stops `import torch, transformers.modeling_utils`.
STANDARD = (
    *("ast", "base64", "calendar", "copy", "datetime", "decimal", "email", "enum", "glob", "hashlib", "http"),
    *("inspect", "json", "logging", "numbers", "pickle", "platform", "queue", "random", "secrets", "select", "socket"),
    *("string", "struct", "subprocess", "threading", "token", "tokenize", "types", "typing", "uuid", "warnings"),
)
