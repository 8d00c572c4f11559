"""Messages of the environment's failures, as the libraries' source words them, and their near misses."""

import pytest

from glm_doctor.logs import explain_log

SITE = "/env/lib/python3.10/site-packages"
LAZY = "RuntimeError: Failed to import transformers.models.bloom.modeling_bloom because of the following error (look up to see its traceback):\n"
NUMPY_BANNER = "A module that was compiled using NumPy 1.x cannot be run in\nNumPy 2.2.6 as it may crash.\n"
OLD_DRIVER = "UserWarning: CUDA initialization: The NVIDIA driver on your system is too old (found version 12080).\n"
UNRELATED = "Traceback (most recent call last):\nKeyError: 'context'"
LOGS = {
    "package-shadowed": [
        "ImportError: cannot import name 'PeftModel' from 'peft' (/home/me/peft.py)",
        "ImportError: cannot import name 'AutoModel' from partially initialized module 'transformers' (most likely due to a circular import) (D:\\work\\transformers.py)",
        "ImportError: cannot import name 'Random' from 'random' (/srv/random.py)",
        f"File \"{SITE}/requests/compat.py\", line 9\nImportError: cannot import name 'detect' from 'chardet' (/srv/chardet.py)",
        "AttributeError: partially initialized module 'torch' has no attribute 'nn' (most likely due to a circular import)",
        "ModuleNotFoundError: No module named 'torch.nn'; 'torch' is not a package",
    ],
    "package-files-damaged": [
        f'File "{SITE}/torch/__init__.py", line 235\nImportError: libcudnn.so.8: cannot open shared object file: No such file',
        f"ImportError: {SITE}/tokenizers/tokenizers.abi3.so: file too short",
    ],
    "pkg-resources-missing": [f"{LAZY}No module named 'pkg_resources'"],
    "library-missing": ["ModuleNotFoundError: No module named 'sentencepiece'"],
    "numpy2-abi": [f"{NUMPY_BANNER}RuntimeError: Numpy is not available", f"{NUMPY_BANNER}{LAZY}_ARRAY_API not found"],
    "accelerate-skew": [
        "AttributeError: 'AdamW' object has no attribute 'train'",
        "TypeError: Accelerator.unwrap_model() got an unexpected keyword argument 'keep_torch_compile'",
        f"{LAZY}cannot import name 'clear_device_cache' from 'accelerate.utils.memory' ({SITE}/accelerate/utils/memory.py)",
    ],
    "peft-transformers-skew": ["ModuleNotFoundError: No module named 'transformers.modeling_layers'"],
    "torch-too-old": [
        f"{LAZY}module 'torch' has no attribute 'compiler'",
        "Disabling PyTorch because PyTorch >= 2.4 is required but found 2.1.2\nImportError: AutoModel requires the PyTorch library but it was not found",
    ],
    "torchao-skew": ["ImportError: cannot import name 'LinearActivationQuantizedTensor' from 'torchao.quantization'"],
    "torchvision-mismatch": [
        f"{LAZY}operator torchvision::nms does not exist",
        "RuntimeError: No such operator torchvision::nms",
    ],
    "bnb-int8-cublaslt": ["cuBLAS API failed with status 15"],
    "lazy-import-masked": [f"{LAZY}something new"],
    "torch-cannot-use-gpu": [
        f"{OLD_DRIVER}ValueError: Your setup doesn't support bf16/gpu.",
        "NotImplementedError: Device type not supported for FP4 quantization: cpu",
    ],
    "bnb-native-library-missing": [
        f"AttributeError: {SITE}/bitsandbytes/libbitsandbytes_cpu.so: undefined symbol: cget_col_row_stats"
    ],
    "bnb-reported-unavailable": [
        "ImportError: Using `load_in_8bit=True` requires Accelerate: `pip install accelerate` and the latest version of bitsandbytes"
    ],
    "model-type-unknown": ["KeyError: 'glm4'"],
    "cpm-kernels-windows-path-entry": [
        "Failed to load cpm_kernels:[WinError 267] 目录名称无效。: 'C:\\\\a.exe'\nNameError: name 'round_up' is not defined"
    ],
    "weights-file-corrupt": [
        "UnpicklingError: Weights only load failed. WeightsUnpickler error: Unsupported operand 118"
    ],
    None: [
        "ImportError: cannot import name 'helper' from 'utils' (/srv/utils.py)",
        "ImportError: cannot import name 'Self' from 'typing' (/usr/lib64/python3.10/typing.py)",
        "ModuleNotFoundError: No module named 'torch_geometric'",
        "ModuleNotFoundError: No module named 'triton'",
        "KeyError: 'glm_path'",
        "ModuleNotFoundError: No module named 'torchao._models.llama'",
        f"ImportError: cannot import name 'a' from partially initialized module 'torch' ({SITE}/torch/__init__.py)",
        "FutureWarning: torch.utils._pytree._register_pytree_node is deprecated. Please use torch.utils._pytree.register_pytree_node instead.",
        "Installed CUDA version 12.2 does not match the version torch was compiled with 12.1 but since the APIs are compatible, accepting this combination",
        f"UserWarning: The installed version of bitsandbytes was compiled without GPU support.\n{UNRELATED}",
        f"{NUMPY_BANNER}{UNRELATED}",
    ],
}


@pytest.mark.parametrize(("id", "log"), [(id, log) for id, logs in LOGS.items() for log in logs])
def test_the_first_finding(id, log):
    assert next((finding.id for finding in explain_log(log, "en").findings), None) == id


@pytest.mark.parametrize(
    ("log", "advice"),
    [
        (OLD_DRIVER, "up to CUDA 12.8"),
        ("has model type `glm4_moe` but Transformers does not recognize this architecture", "transformers 4.54.1 has"),
        (
            "This modeling file requires the following packages that were not found in your environment: configuration_chatglm. Run `pip install configuration_chatglm`",
            "never install a package of that name",
        ),
    ],
)
def test_the_logs_own_values_are_in_the_advice(log, advice):
    assert advice in explain_log(log, "en").findings[0].remedy
