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
WITHOUT_DEEPSPEED = Text(
    "On one GPU, take deepspeed out of the requirements.", "单卡时请把 deepspeed 从依赖清单中去掉。"
)
SET_FIRST = Text(
    "Set the variable on a line of its own: `set CUDA_VISIBLE_DEVICES=0` in cmd, or `$env:CUDA_VISIBLE_DEVICES=0` in PowerShell.",
    "请单独用一行设置变量：cmd 中用 `set CUDA_VISIBLE_DEVICES=0`，PowerShell 中用 `$env:CUDA_VISIBLE_DEVICES=0`。",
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

define(
    "file-in-use",
    Text("Windows will not change a file that is open", "Windows 不允许改动已被打开的文件"),
    Text(
        "Another program has it open, such as an editor, a virus scanner or a sync client. Or the script saves a model over the files that it loaded it from.",
        "有其他程序（如编辑器、杀毒软件或网盘同步）打开了它，或者脚本把模型保存到了加载它的那些文件上。",
    ),
    Text(
        "Save into a new folder that no sync client watches, and close other programs that use it.",
        "保存到一个不被网盘同步的新目录，并关闭正在使用它的其他程序。",
    ),
    Text("Running as administrator.", "以管理员身份运行。"),
    area="run",
    log=(
        Clue("PermissionError: [WinError 32]"),
        *clues("(os error 1224)", "Os { code: 1224,"),
        Clue("PermissionError: [WinError 5] {path}tmp-checkpoint-"),
    ),
)

define(
    "path-too-long",
    Text("A path is longer than Windows allows", "路径长度超过了 Windows 的限制"),
    Text(
        "By default a path may have 260 characters, and caches and packages have deep folders.",
        "默认情况下路径最长 260 个字符，而缓存和软件包的目录层级很深。",
    ),
    Text(
        "Move the environment to a short path, and set HF_HOME to one such as `D:\\hf`. Or turn on LongPathsEnabled in Windows.",
        "把环境移到较短的路径，并把 HF_HOME 设为 `D:\\hf` 这样的短路径。或者在 Windows 中启用 LongPathsEnabled。",
    ),
    log=(
        Clue("[WinError 206]", unless=("CreateProcess",)),  # which gives it for a long command line
        Clue("does not have Windows Long Path support enabled"),
    ),
)

define(
    "backslash-in-string",
    Text("Python reads the backslashes of a path as escapes", "Python 把路径中的反斜杠当成了转义符"),
    Text(
        "In a plain string, the `\\U` of `C:\\Users` starts a character's code, and `\\n` and `\\t` are a new line and a tab.",
        "在普通字符串中，`C:\\Users` 里的 `\\U` 表示字符编码的开头，`\\n` 和 `\\t` 则是换行和制表符。",
    ),
    Text('Put `r` before the string, as in `r"C:\\Users\\me"`.', '在字符串前加上 `r`，例如 `r"C:\\Users\\me"`。'),
    area="code",
    log=(Clue("SyntaxError: (unicode error) 'unicodeescape' codec can't decode"),),
)

define(
    "needs-linux",
    Text("A library or a command is made for Linux", "某个库或命令只适用于 Linux"),
    Text(
        "Windows lacks modules such as `resource` and `fcntl`, and its shells do not take `NAME=VALUE` before a command. vLLM and DeepSpeed are written for Linux.",
        "Windows 没有 `resource`、`fcntl` 等模块，它的命令行也不支持在命令前写 `NAME=VALUE`。vLLM 和 DeepSpeed 是为 Linux 编写的。",
    ),
    Text("Leave that part out, or work in WSL 2.", "去掉这一部分，或改用 WSL 2。"),
    log=(
        *(Clue(f"ModuleNotFoundError: No module named '{name}'") for name in ("resource", "fcntl", "pwd", "termios")),
        Clue("Windows not yet supported for torch.compile"),
        Clue("Unable to pre-compile async_io", also=("AppData", "python.exe", "Windows"), detail=WITHOUT_DEEPSPEED),
        *clues(
            "'CUDA_VISIBLE_DEVICES' is not recognized as an internal or external command",
            "CUDA_VISIBLE_DEVICES={devices} : The term 'CUDA_VISIBLE_DEVICES",
            "(CUDA_VISIBLE_DEVICES={devices}:String) [], CommandNotFoundException",
            detail=SET_FIRST,
        ),
        Clue(
            "'CUDA_VISIBLE_DEVICES' {words}", when=lambda gaps: "不是内部或外部命令" in gaps["words"], detail=SET_FIRST
        ),
    ),
)

define(
    "compiler-missing",
    Text("pip has to compile a package, and finds no compiler", "pip 需要编译某个软件包，但找不到编译器"),
    Text(
        "The release that was asked for has no wheel for this Python on Windows. Most often it is older than the Python.",
        "要安装的版本没有适用于当前 Python 的 Windows wheel，通常是因为它比这个 Python 更旧。",
    ),
    Text(
        "Install a later release of that package, or use a Python of its time. Otherwise install Microsoft's C++ Build Tools.",
        "安装该软件包的更新版本，或使用与它同时期的 Python。否则请安装微软的 C++ Build Tools。",
    ),
    log=(Clue("Microsoft Visual C++ 14.0 or greater is required"),),
)

define(
    "labels-are-int32",
    Text("The labels are 32-bit integers, and the loss needs 64", "标签是 32 位整数，而损失函数需要 64 位"),
    Text(
        "On Windows, NumPy before 2.0 makes int32 from a list of integers, so a collator that works on Linux fails.",
        "在 Windows 上，2.0 之前的 NumPy 会把整数列表转成 int32，所以在 Linux 上正常的 collator 会出错。",
    ),
    Text(
        "Add `dtype=np.int64` where the labels become an array, or call `.long()` on them.",
        "在把标签转成数组的地方加上 `dtype=np.int64`，或对标签调用 `.long()`。",
    ),
    area="code",
    log=(
        Clue("expected scalar type Long but found Int", also=("cross_entropy", "nll_loss"), alone=True),
        Clue("\"nll_loss{kernel}\" not implemented for 'Int'"),
    ),
)
