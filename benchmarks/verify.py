"""`glm-doctor verify` as a whole process at ChatGLM2-6B's size: its time and its peak memory. Linux only.

    python benchmarks/verify.py FOLDER [--layers 2 4 28] [--against]

FOLDER needs ChatGLM2's or 3's code, config and tokenizer, and no weights; its code is run. The weights are random,
and go in the temporary folder: 12.5 GB for 28 layers. `--against` also times the comparison of an int4 copy.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
from pathlib import Path

from merge import INNER, SIZE, VOCABULARY, build
from processes import measure

SIZES = {"hidden_size": SIZE, "ffn_hidden_size": INNER, "padded_vocab_size": VOCABULARY}
HEADS = {"num_attention_heads": 32, "kv_channels": 128, "multi_query_group_num": 2}


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def show(title, *arguments):
    before = cpu_seconds()
    # Random weights predict nothing, which is an error.
    cost = measure("-m", "glm_doctor", "verify", *arguments, "--trust-remote-code", statuses=(1,))
    print(f"{title:24} {cost.seconds:6.1f} s  {cpu_seconds() - before:6.1f} s of CPU  {cost.peak / 2**30:.2f} GiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 4, 28])
    parser.add_argument("--against", action="store_true")
    options = parser.parse_args()
    for layers in options.layers:
        with tempfile.TemporaryDirectory() as scratch:
            home = Path(scratch)
            builder = multiprocessing.Process(target=build, args=(home, layers, options.folder))
            builder.start()
            builder.join()
            base, copy = home / "base", home / "int4"
            config = json.loads((base / "config.json").read_bytes())
            (base / "config.json").write_text(json.dumps(config | SIZES | HEADS | {"num_layers": layers}))
            show(f"{layers} layers", base)
            if options.against:
                measure("-m", "glm_doctor", "quantize", base, "--out", copy, "--bits", 4)
                show(f"{layers} layers, int4 against", copy, "--against", base)


if __name__ == "__main__":
    main()
