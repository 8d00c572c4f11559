"""Errors of Windows, of old demos and of model code, each in the library's words and with a near miss."""

import pytest

from glm_doctor.logs import explain_log

CONFIG = "AttributeError: 'ChatGLMConfig' object has no attribute 'num_hidden_layers'"
UNTRUSTED = (
    "The repository m contains custom code which must be executed to correctly load the model. You can inspect the "
    "repository content at /m .\nPlease pass the argument `trust_remote_code=True` to allow custom code to be run.\n"
)


def ids(log):
    return [found.id for found in explain_log(log, "en").findings]


@pytest.mark.parametrize(
    ("id", "log", "right", "wrong"),
    [
        ("torch-dll-not-loaded", 'OSError: [WinError 126] 找不到指定的模块。 Error loading "D:\\{}.dll" or one of its dependencies.', "torch\\lib\\fbgemm", "qt\\core"),
        ("torch-dll-not-loaded", 'OSError: [WinError {}] It failed. Error loading "D:\\torch\\lib\\c10.dll" or one of its dependencies.', "1114", "1455"),
        ("text-in-system-encoding", "UnicodeDecodeError: '{}' codec can't decode byte 0xad in position 9", "gbk", "utf-8"),
        ("symlink-not-allowed", "OSError: [WinError {}] 客户端没有所需的特权。: 'a' -> 'b'", "1314", "131"),
        ("openmp-loaded-twice", "OMP: Error #{}: Initializing libiomp5md.dll, but found it already initialized.", "15", "150"),
        ("torch-lacks-libuv", "RuntimeError: use_libuv was {} without libuv support", "requested but PyTorch was build", "off"),
        ("nccl-unavailable", "RuntimeError: Distributed package doesn't have {} built in", "NCCL", "MPI"),
        ("main-guard-missing", "RuntimeError: \n    An attempt has been made to start a new {} before the\n", "process", "run"),
        ("file-in-use", "PermissionError: [WinError {}] 另一个程序正在使用此文件，进程无法访问。: 'out'", "32", "33"),
        ("file-in-use", "PermissionError: [WinError 5] 拒绝访问。: 'out/{}-500' -> 'out/last'", "tmp-checkpoint", "step"),
        ("file-in-use", "SafetensorError: Error while serializing: IoError(Os {{ code: {}, kind: Uncategorized", "1224", "28"),
        ("path-too-long", "{}FileNotFoundError: [WinError 206] 文件名或扩展名太长。", "", "hp = _winapi.CreateProcess(\n"),
        ("backslash-in-string", "SyntaxError: (unicode error) '{}' codec can't decode bytes in position 2-3", "unicodeescape", "utf-8"),
        ("needs-linux", "ModuleNotFoundError: No module named '{}'", "resource", "resources"),
        ("needs-linux", "'{}' 不是内部或外部命令，也不是可运行的程序", "CUDA_VISIBLE_DEVICES", "python"),
        ("needs-linux", "ObjectNotFound: ({}:String) [], CommandNotFoundException", "CUDA_VISIBLE_DEVICES=0", "pip"),
        ("compiler-missing", "error: Microsoft Visual C++ {} is required.", "14.0 or greater", "Redistributable"),
        ("labels-are-int32", "RuntimeError: expected scalar type Long but found {}", "Int", "Float"),
        ("eval-returns-no-loss", "File \"trainer.py\", line 3, in {}\nKeyError: 'loss'", "prediction_step", "compute_loss"),
        ("checkpoint-is-safetensors", "FileNotFoundError: [Errno 2] No such file or directory: 'out/{}/pytorch_model.bin'", "checkpoint-40", "base"),
        ("pydantic-json-arguments", "TypeError: `{}` keyword arguments are no longer supported.", "dumps_kwargs", "load_kwargs"),
        ("library-missing", "PackageNotFoundError: No package metadata was found for The '{}>=0.9.3' distribution was not found", "deepspeed", "mine"),
        ("file-not-utf8", 'File "{}/modeling_chatglm.py", line 1\nSyntaxError: invalid non-printable character U+FEFF', "transformers_modules", "notes"),
        ("tied-head-undeclared", 'File "a.py"\nRuntimeError: The weights trying to be saved contained shared tensors [{{"{}.weight"}}]', "word_embeddings", "conv"),
        ("embedding-accessor-or-resize", "TypeError: Old language model head is of type <class 'm.{}'>, which is not", "NormHead", "Conv1D"),
        ("remote-code-needs-newer-transformers", "AttributeError: '{}' object has no attribute '_set_gradient_checkpointing'", "ChatGLMForConditionalGeneration", "UNet"),
        ("baichuan-refuses-bnb-config", "TypeError: '{}' object is not subscriptable", "BitsAndBytesConfig", "LoraConfig"),
        ("baichuan-quantized-loader", "{}AttributeError: 'LoraModel' object has no attribute 'hf_quantizer'", "", "Qwen2Model\n"),
        ("dynamic-cache-into-legacy-code", 'File "{}.py", line 1, in __init__\n' + CONFIG, "transformers/cache_utils", "vllm/config"),
        ("non-finite-loss-or-logits", "{}.cu:110: block: [0,0,0], thread: [0,0,0] Assertion `input[0] != 0` failed.", "TensorCompare", "Mine"),
        ("gguf-converter-failed", 'File "chatglm.py", line 1, in {}\nKeyError: \'vocab_size\'', "set_vocab", "main"),
        ("gguf-converter-failed", "ValueError: Can not {} tensor 'encoder.layers.0.mlp.dense_4h_to_h.weight_scale'", "map", "copy"),
        ("gguf-converter-failed", "NotImplementedError: BPE {} was not recognized - update get_vocab_base_pre()", "pre-tokenizer", "dropout"),
        ("remote-code-not-trusted", "{}" + UNTRUSTED, "ValueError: ", "WARNING:hf-to-gguf:Failed to load model config from m: "),
    ],
)  # fmt: skip
def test_a_case_and_its_near_miss(id, log, right, wrong):
    assert ids(log.format(right)) == [id]
    assert id not in ids(log.format(wrong))


def test_a_warning_that_was_recovered_from_does_not_hide_the_last_error():
    log = f"WARNING:export:no config: {UNTRUSTED}INFO:export:wrote 18 tensors\nKeyError: 'vocab_size'"
    report = explain_log(log, "en")
    assert (report.findings, report.unexplained) == ([], "KeyError: 'vocab_size'")


def test_advice_names_the_users_own_line_even_from_a_later_link_of_the_chain():
    inner = '  File "/e/site-packages/a.py", line 3, in f\n    x\nRuntimeError: Distributed package doesn\'t have NCCL built in\n'
    header, own = (
        "Traceback (most recent call last):\n",
        '  File "D:\\微调\\train.py", line 12, in <module>\n    go()\n',
    )
    chained = f"{header}{inner}\nThe above exception was the direct cause of the following exception:\n\n{header}{own}OSError: no"
    for log in (header + own + inner, chained):
        assert explain_log(log, "en").findings[0].remedy.startswith("In your code, it fails at D:\\微调\\train.py:12.")
    assert "your code" not in explain_log(header + inner, "en").findings[0].remedy
