"""The quantized layer's speed through `forward`, as ratios to its rivals within one run.

    python benchmarks/layer.py [--bits 4] [--group-size 32] [--dtype bfloat16] [--shapes chatglm2] [--device cpu]

A time is that of the four linear layers of one block, whose weights are larger than the cache. The contenders take
turns, and a ratio is the median over those rounds. Above 1, ours is the faster.
"""

import argparse
import copy
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn

from glm_doctor_quant import QuantizedLinear, quantize_weight, unpack
from glm_doctor_quant.matmul import compute_dtype

SHAPES = {  # (outputs, inputs). The kernels were tuned on the first two
    "chatglm2": [(4608, 4096), (4096, 4096), (27392, 4096), (4096, 13696)],
    "chatglm1": [(12288, 4096), (4096, 4096), (16384, 4096), (4096, 16384)],
    "baichuan13b": [(15360, 5120), (5120, 5120), (13696, 5120), (5120, 13696)],
    "ragged": [(5001, 3000), (3000, 3000), (20002, 3000), (3000, 10002)],  # for --group-size 0
}
BLOCKS = 8  # a short pass is timed so many times in a row, as a model's blocks follow each other
SHORT_SECONDS = 0.05
os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes would fetch a kernel


class Bench:
    def __init__(self, options):
        self.device, self.dtype = options.device, getattr(torch, options.dtype)
        self.shapes = SHAPES[options.shapes]
        self.floats = [self.linear(*shape) for shape in self.shapes]
        self.ours = [
            QuantizedLinear.from_linear(one, options.bits, group_size=options.group_size) for one in self.floats
        ]
        # Where torch has no fast matmul for a dtype, the rivals would take minutes. They get fp32 instead.
        self.rival_dtype = compute_dtype(self.floats[0].weight)
        self.dense = [copy.deepcopy(linear).to(self.rival_dtype) for linear in self.floats]

    def linear(self, outputs, inputs):
        linear = nn.utils.skip_init(nn.Linear, inputs, outputs, bias=False, dtype=self.dtype, device=self.device)
        linear.weight.data.copy_(torch.empty(outputs, inputs, device=self.device).uniform_(-0.05, 0.05))
        return linear.requires_grad_(False)

    def step(self, layers, tokens, training=False, dtype=None):
        like = {"dtype": dtype or self.dtype, "device": self.device}
        inputs = [torch.randn(1, tokens, columns).to(**like).requires_grad_(training) for _, columns in self.shapes]
        grads = [torch.randn(1, tokens, rows).to(**like) for rows, _ in self.shapes]

        @torch.set_grad_enabled(training)
        def run():
            for layer, x, grad in zip(layers, inputs, grads):
                y = layer(x)
                if training:
                    torch.autograd.grad(y, x, grad)

        return run

    def seconds(self, run, repeats):
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        if self.device != "cpu":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    def compare(self, title, ours, rivals, rounds, may_be_short=False):
        runs, repeats = {"ours": ours, **rivals}, {}
        for name, run in runs.items():
            self.seconds(run, 1)
            repeats[name] = BLOCKS if may_be_short and self.seconds(run, 1) < SHORT_SECONDS else 1
        times = [{name: self.seconds(run, repeats[name]) for name, run in runs.items()} for _ in range(rounds)]
        own = statistics.median(turn["ours"] for turn in times)
        ratios = [
            f"{statistics.median(turn[name] / turn['ours'] for turn in times):.2f}x {name}" for name in list(runs)[1:]
        ]
        print(f"{title:<34}{own * 1e3:8.2f} ms   {', '.join(ratios)}", flush=True)
        return own

    def reading(self):
        """torch's fastest pass over the same bytes, scales included."""
        tensors = [tensor for layer in self.ours for tensor in (layer.weight, layer.weight_scale)]
        parts = [tensor.flatten().view(torch.int8) for tensor in tensors]
        words = [part[: len(part) // 8 * 8].view(torch.int64) for part in parts]
        return lambda: [part.sum() for part in words]

    def bitsandbytes(self, training):
        """NF4 layers. For inference on a CPU with AVX-512 they repack their weights, and can no longer train."""
        import bitsandbytes

        layers = []
        for linear in self.dense:
            layer = bitsandbytes.nn.Linear4bit(
                *linear.weight.shape[::-1], False, self.rival_dtype, False, "nf4", device="meta"
            )
            weight = bitsandbytes.nn.Params4bit(linear.weight.data, False, compress_statistics=False, quant_type="nf4")
            layer.weight = weight.to(self.device)
            layers.append(layer.train(training))
        return layers

    def torch_int4(self):
        """torch's own CPU kernel on the same codes, repacked. For one scale a row it gets its largest groups."""
        layers = []
        for layer in self.ours:
            codes = torch._convert_weight_to_int4pack_for_cpu(unpack(layer.weight, 4).int() + 8, 1)
            scales = layer.weight_scale.view(layer.out_features, -1).T.to(self.rival_dtype)
            group = math.gcd(layer.in_features // len(scales), 256)
            scales = scales.repeat_interleave(layer.in_features // len(scales) // group, 0)
            scales = torch.stack([scales, 0 * scales], 2).contiguous()
            layers.append(lambda x, rest=(codes, group, scales): torch._weight_int4pack_mm_for_cpu(x[0], *rest))
        return layers

    def chatglm(self, folder):
        """The model's own CPU layer, which is fp32, with its parallel C kernel."""
        sys.path.insert(0, str(folder))
        import quantization

        quantization.cpu_kernels = quantization.CPUKernel(compile_parallel_kernel=True)
        multiply = quantization.W8A16LinearCPU.apply
        layers = []
        for own, linear in zip(self.ours, self.dense):
            floats = linear.weight.float().clone()  # its optional cache, without which it is several times slower
            cache = SimpleNamespace(tensor=floats, data_ptr=floats.data_ptr)
            rest = own.weight, own.weight_scale.float(), own.bits, cache
            layers.append(lambda x, rest=rest: multiply(x, *rest))
        return layers


def in_plain_torch(run):
    return mock.patch.dict(os.environ, GLM_DOCTOR_KERNELS="off")(run)


def without_avx512():
    """Settings that each library reads as it starts. bitsandbytes has none, so it is left out."""
    from numba.core.codegen import get_host_cpu_features

    features = get_host_cpu_features().replace("+avx512", "-avx512").replace("+avx10", "-avx10")
    return {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": features.replace("+amx", "-amx").replace("+evex512", "-evex512"),
        "ATEN_CPU_CAPABILITY": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--bits", type=int, choices=(4, 8), default=4)
    parser.add_argument("--group-size", type=int, default=32, help="0 for one scale a row")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--shapes", choices=SHAPES, default="chatglm2")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--no-avx512", action="store_true")
    parser.add_argument("--chatglm", type=Path, help="a copy of an unrepaired chatglm2-6b-int4; runs its code, and gcc")
    options = parser.parse_args()
    if options.no_avx512 and "NUMBA_CPU_FEATURES" not in os.environ:
        sys.exit(subprocess.run([sys.executable, *sys.argv], env=os.environ | without_avx512()).returncode)
    if options.chatglm and options.group_size:
        parser.error("ChatGLM's kernel needs --group-size 0")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    report(Bench(options), options)


def report(bench, options):
    form = f"int{options.bits}, group size {options.group_size}"
    print(f"{options.shapes}, {form}, {options.dtype}, rivals in {bench.rival_dtype}")
    # These rivals' CPU kernels take only some shapes, and only bf16 at speed.
    regular = options.shapes != "ragged" and not options.no_avx512
    on_cpu, tuned = options.device == "cpu", regular and options.dtype == "bfloat16"
    fixed = {"dense": bench.dense}
    inferring = fixed | ({"bitsandbytes": bench.bitsandbytes(False)} if regular else {})
    inferring |= {"torch's int4": bench.torch_int4()} if on_cpu and tuned and options.bits == 4 else {}
    training = fixed | ({"bitsandbytes": bench.bitsandbytes(True)} if regular else {})

    def steps(rivals, tokens, train=False):
        return {name: bench.step(layers, tokens, train, bench.rival_dtype) for name, layers in rivals.items()}

    bench.compare("1 token", bench.step(bench.ours, 1), {"reading": bench.reading(), **steps(inferring, 1)}, 11, True)
    bench.compare("8 tokens", bench.step(bench.ours, 8), steps(inferring, 8), 7, True)
    bench.compare("512 tokens", bench.step(bench.ours, 512), steps(inferring, 512), 3)
    for tokens, rounds in (64, 5), (512, 3):
        title = f"forward and backward, {tokens} tokens"
        bench.compare(title, bench.step(bench.ours, tokens, True), steps(training, tokens, True), rounds)

    def quantize():
        return [quantize_weight(linear.weight, options.bits) for linear in bench.floats]

    seconds = bench.compare("quantizing, one scale a row", quantize, {"plain torch": in_plain_torch(quantize)}, 3)
    print(f"{'':<34}{sum(rows * columns for rows, columns in bench.shapes) / seconds / 1e9:8.1f} G weights/s")
    if options.chatglm:
        theirs = bench.chatglm(options.chatglm)
        for tokens in 1, 8, 512:
            ours, rival = bench.step(bench.ours, tokens), {"ChatGLM's": bench.step(theirs, tokens, dtype=torch.float32)}
            bench.compare(f"forward, {tokens}", ours, rival, 3)
            bench.compare(f"forward, {tokens}, plain torch", in_plain_torch(ours), rival, 3)


if __name__ == "__main__":
    main()
