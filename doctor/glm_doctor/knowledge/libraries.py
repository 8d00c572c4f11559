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
MAIN = (*LIBRARIES, *SUPPORTING, *TOKENIZER_LIBRARIES)  # what a script or a model's code imports itself
