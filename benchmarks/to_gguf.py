"""`convert --to gguf --bits 4` as a whole process, beside llama.cpp's two steps. The weights are random. Linux only.

    python benchmarks/to_gguf.py CHATGLM3_FOLDER --converter convert_hf_to_gguf.py --quantizer llama-quantize

The folder needs code, config and tokenizer, and no weights. llama.cpp's converter runs that code.
The files go in the temporary folder: 29 GB at full size.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
from pathlib import Path

from merge import build, measure


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--converter", type=Path, required=True)
    parser.add_argument("--quantizer", type=Path, required=True)
    parser.add_argument("--layers", type=int, default=28)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        builder = multiprocessing.Process(target=build, args=(home, options.layers, options.folder))
        builder.start()
        builder.join()
        base, floats, out = home / "base", home / "f16.gguf", home / "int4.gguf"
        config = json.loads((base / "config.json").read_bytes()) | {"num_layers": options.layers}
        (base / "config.json").write_text(json.dumps(config))
        ours = [sys.executable, "-m", "glm_doctor"]
        measure(*ours, "fix", base, "--apply")  # the converter loads the tokenizer's code, which is too old as it is
        tables = ["--output-tensor-type", "q8_0", "--token-embedding-type", "q8_0"]  # as ours are
        steps = {
            "glm-doctor": [*ours, "convert", base, "--to", "gguf", "--bits", 4, "--out", out],
            "converter": [sys.executable, options.converter, base, "--outtype", "f16", "--outfile", floats],
            "quantizer": [options.quantizer, *tables, floats, out, "Q4_0"],
        }
        seconds = {}
        for name, command in steps.items():
            seconds[name], peak, _ = measure(*command)
            print(f"{name:10} {seconds[name]:5.1f} s  {peak:5.2f} GiB", flush=True)
            out.unlink(missing_ok=True)
    print(f"{(seconds['converter'] + seconds['quantizer']) / seconds['glm-doctor']:.1f}x llama.cpp's speed")


if __name__ == "__main__":
    main()
