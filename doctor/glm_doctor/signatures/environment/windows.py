"""Failures that are common on Windows, where most training code was never tried."""

from __future__ import annotations

from glm_doctor_quant.common.text import Text

from ..signature import Clue, clues, signature_list

SIGNATURES, define = signature_list(area="libraries")

NEEDS_OPENMP = Text(
    "If this is torch 2.4.0, install 2.4.1: that one release needs a DLL which Windows lacks.",
    "如果 torch 是 2.4.0，请安装 2.4.1：只有这个版本依赖一个 Windows 没有的 DLL。",
)
IMPORT_FIRST = Text(
    "Import torch before PyQt, pandas and other compiled libraries, which can bring an older C++ runtime.",
    "请在 PyQt、pandas 等编译型库之前导入 torch：它们可能带有较旧的 C++ 运行库。",
)

define(
    "torch-dll-not-loaded",
    Text("Windows cannot load one of torch's DLLs", "Windows 无法加载 torch 的某个 DLL"),
    Text(
        "A library that the DLL needs is absent or too old. Most often that is Microsoft's C++ runtime.",
        "该 DLL 依赖的库不存在或版本过旧，最常见的是微软的 C++ 运行库。",
    ),
    Text(
        "Install the latest Microsoft Visual C++ Redistributable (x64). If it still fails, install torch in a new environment, with pip or with conda but not both.",
        "安装最新的 Microsoft Visual C++ Redistributable（x64）。如果仍然失败，请在新环境中安装 torch，不要混用 pip 和 conda。",
    ),
    Text("Downloading a single DLL from a web site.", "从网站下载单个 DLL 文件。"),
    log=(
        Clue('[WinError 126] {words} Error loading "{folder}fbgemm.dll"', detail=NEEDS_OPENMP),
        Clue('[WinError 1114] {words} Error loading "{folder}torch\\lib', detail=IMPORT_FIRST),
        *clues(*(f'[WinError {code}] {{words}} Error loading "{{folder}}torch\\lib' for code in (126, 127, 182, 193))),
        Clue("from torch._C import * ImportError: DLL load failed"),
    ),
)

define(
    "text-in-system-encoding",
    Text("Text is read or written in the system's encoding", "文本按系统默认编码读写"),
    Text(
        "Without `encoding=`, Python on Windows uses the system's code page, such as GBK. Data and settings are nearly always UTF-8.",
        "不指定 `encoding=` 时，Windows 上的 Python 使用系统代码页（如 GBK），而数据和配置文件几乎都是 UTF-8。",
    ),
    Text(
        'Add `encoding="utf-8"` to the `open` call. If the call is in a library or a `print`, set PYTHONUTF8=1 before Python starts: `set PYTHONUTF8=1` in cmd, or `$env:PYTHONUTF8=1` in PowerShell.',
        '给 `open` 加上 `encoding="utf-8"`。如果出错的是某个库或 `print`，请在启动 Python 之前设置 PYTHONUTF8=1：cmd 中用 `set PYTHONUTF8=1`，PowerShell 中用 `$env:PYTHONUTF8=1`。',
    ),
    Text('`errors="ignore"`, which damages the text.', '`errors="ignore"`：文本会被破坏。'),
    area="code",
    log=clues(
        *(
            f"'{codec}' codec can't {verb}"
            for codec in ("gbk", "charmap", "cp950", "cp932", "cp949")
            for verb in ("decode", "encode")
        )
    ),
)

define(
    "symlink-not-allowed",
    Text("Windows refuses to make a symbolic link", "Windows 不允许创建符号链接"),
    Text(
        "An ordinary account may not make links, and download caches use them.",
        "普通账户没有创建链接的权限，而下载缓存会用到链接。",
    ),
    Text(
        "Turn on Developer Mode in Windows' settings. Or download the model into a plain folder with `--local-dir`, and load it from there.",
        "在 Windows 设置中打开“开发者模式”。或者用 `--local-dir` 把模型下载到普通目录，再从那里加载。",
    ),
    log=(Clue("[WinError 1314]"),),
)

define(
    "openmp-loaded-twice",
    Text("Two copies of the OpenMP runtime are loaded", "加载了两份 OpenMP 运行库"),
    Text(
        "torch from pip brings one, and conda's NumPy or another library brings a second.",
        "pip 安装的 torch 自带一份，conda 的 NumPy 或其他库又带来一份。",
    ),
    Text(
        "Make a new environment, and install torch and NumPy in it with pip alone.",
        "新建一个环境，只用 pip 安装 torch 和 NumPy。",
    ),
    Text(
        "KMP_DUPLICATE_LIB_OK=TRUE, with which the program may crash or compute wrong results.",
        "设置 KMP_DUPLICATE_LIB_OK=TRUE：程序可能崩溃或算出错误的结果。",
    ),
    log=(Clue("OMP: Error #15:"),),
)

define(
    "torch-lacks-libuv",
    Text(
        "torch's distributed store needs libuv, which this build lacks",
        "torch 的分布式存储需要 libuv，而当前构建不包含它",
    ),
    Text(
        "From 2.4, torch asks for libuv by default, and its Windows builds can lack it.",
        "从 2.4 起 torch 默认使用 libuv，而它的 Windows 版本可能不包含 libuv。",
    ),
    Text(
        "On one GPU, start the script with `python`, not `torchrun`. On several, set USE_LIBUV=0; if `torchrun` ignores that, work in WSL 2.",
        "单卡时直接用 `python` 启动脚本，不要用 `torchrun`。多卡时设置 USE_LIBUV=0；如果 `torchrun` 不理会该设置，请改用 WSL 2。",
    ),
    log=(Clue("use_libuv was requested but PyTorch was"),),
)

define(
    "nccl-unavailable",
    Text("This torch has no NCCL for distributed training", "当前的 torch 没有用于分布式训练的 NCCL"),
    Text("Only torch's GPU builds for Linux have NCCL.", "只有 Linux 上的 GPU 版 torch 才包含 NCCL。"),
    Text(
        "On one GPU, start the script with `python`, without `torchrun`, DeepSpeed or `--local_rank`. On several, pass `--ddp_backend gloo` to Trainer, or work in WSL 2. On Linux, install a CUDA build of torch.",
        "单卡时直接用 `python` 启动脚本，不要用 `torchrun`、DeepSpeed 或 `--local_rank`。多卡时给 Trainer 传入 `--ddp_backend gloo`，或改用 WSL 2。在 Linux 上请安装 CUDA 版的 torch。",
    ),
    log=(Clue("Distributed package doesn't have NCCL built in"),),
)

define(
    "main-guard-missing",
    Text("Each worker process runs the whole script again", "每个工作进程都会把整个脚本重新运行一遍"),
    Text(
        "On Windows and macOS, and with CUDA, a worker starts by importing the script.",
        "在 Windows、macOS 上，以及使用 CUDA 时，工作进程启动时会导入脚本。",
    ),
    Text(
        'Move the script\'s work under `if __name__ == "__main__":`. Or use no workers: `dataloader_num_workers=0`, and no `num_proc`.',
        '把脚本的主体移到 `if __name__ == "__main__":` 之下。或者不用工作进程：设置 `dataloader_num_workers=0`，并去掉 `num_proc`。',
    ),
    area="code",
    log=clues(
        "An attempt has been made to start a new process before the",
        "current process has finished its bootstrapping phase",
    ),
)
