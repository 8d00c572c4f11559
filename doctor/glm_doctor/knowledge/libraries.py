"""The names of the libraries that we look for."""

LIBRARIES = ("torch", "transformers", "accelerate", "peft", "bitsandbytes")
TOKENIZER_LIBRARIES = ("sentencepiece", "tiktoken", "icetk")
# What fine-tuning projects import besides. Any other name may be a module of the project's own.
COMPANIONS = (
    *("datasets", "deepspeed", "fire", "gradio", "jieba", "loguru", "matplotlib", "mdtex2html", "modelscope", "nltk"),
    *("pandas", "rouge_chinese", "sklearn", "streamlit", "tensorboard", "trl", "typer", "wandb"),
)
SUPPORTING = ("huggingface_hub", "tokenizers", "safetensors", "numpy")
OTHERS = (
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
