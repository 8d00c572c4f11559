"""A family is one row of the table, and no other code knows it by name."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import glm_doctor
import glm_doctor_fixes
import glm_doctor_quant
from glm_doctor_quant.common.families import FAMILIES, UNKNOWN, WITH_CODE, family_of
from support.models import SOURCES, edit, edit_json, lay_out, unpack_by_the_book
from support.using import add_lora, assert_close, found, installed, load, load_as_saved, logits, randomise_lora

ROW = """
    Family(
        "Zebra",
        "zebra",
        code_names=("mixer", "stripes"),
        tokenizer_name="zebra",
        published=r"zebra-\\d+b",
        layers=Layers(
            attention=("mixer",),
            attention_out=(),
            mlp_in=("widen",),
            mlp_out=("narrow",),
            lora=("mixer",),
            blocks="stripes",
            embeddings=("lexicon",),
            head="readout",
        ),
        sizes=Sizes(layers=("depth",), hidden=("width",), vocabulary=("words",)),
        prompt=Prompt(stops=("<|halt|>", "<|neigh|>")),
        reads_quantization_bit=True,
    ),"""
IDS = torch.tensor([[5, 9, 33, 70, 12, 8]])
MATRICES = {"mixer": (96, 32), "widen": (64, 32), "narrow": (32, 64)}
SCRIPT = """\
from peft import LoraConfig
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained("someone/zebra-7b", trust_remote_code=True)
copied = LoraConfig(target_modules=["q_proj", "dense_h_to_4h", "down_proj", "readout"])
bare = LoraConfig(r=4)
"""


def doctor_with(row, home):
    """The command line of a copy of the product whose table also has `row`."""
    package = Path(shutil.copytree(*glm_doctor_quant.__path__, home / "glm_doctor_quant"))
    edit(package / "common/families.py", "\nFAMILIES = (", f"\nFAMILIES = ({row}")
    path = os.pathsep.join(filter(None, (str(home), os.environ.get("PYTHONPATH"))))

    def run(*arguments, status=(0,)):
        command = [sys.executable, "-m", "glm_doctor", *map(str, arguments)]
        done = subprocess.run(
            command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True, errors="replace"
        )
        assert done.returncode in status, done.stdout + done.stderr
        return done.stdout

    return run


def findings(doctor, *targets):
    report = json.loads(doctor("check", *targets, "--format", "json", status=(0, 1)))
    return {finding["id"]: finding for finding in report["findings"]}


def lay_out_zebra(folder):
    for part in ("common", "zebra"):
        shutil.copytree(SOURCES / part, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(lay_out("baichuan", folder.with_name("donor")) / "tokenizer.model", folder)
    classes = {
        "AutoConfig": "configuration_zebra.ZebraConfig",
        "AutoModelForCausalLM": "modeling_zebra.ZebraForCausalLM",
    }
    sizes = {"words": 128, "width": 32, "depth": 2}
    edit_json(folder / "config.json", model_type="zebra", auto_map=classes, tie_word_embeddings=False, **sizes)
    edit_json(folder / "config.json", torch_dtype="float32", eos_token_id=126, pad_token_id=0)
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="ZebraTokenizer",
        auto_map={"AutoTokenizer": ["tokenization_zebra.ZebraTokenizer", None]},
        added_tokens_decoder={"126": {"content": "<|halt|>"}, "127": {"content": "<|neigh|>"}},
        pad_token="<unk>",
    )
    shapes = {"lexicon": (128, 32), "readout": (128, 32)}
    for index in range(2):
        shapes |= {f"stripes.{index}.{name}": shape for name, shape in {**MATRICES, "norm": (32,)}.items()}
    generator = torch.Generator().manual_seed(0)
    weights = {f"{name}.weight": torch.randn(shape, generator=generator) / 4 for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def doctor(tmp_path_factory):
    return doctor_with(ROW, tmp_path_factory.mktemp("product"))


@pytest.fixture(scope="module")
def zebra(doctor, tmp_path_factory):
    folder = lay_out_zebra(tmp_path_factory.mktemp("repaired") / "zebra")
    doctor("fix", folder, "--apply")
    return folder


def test_the_row_makes_check_know_the_code(doctor, tmp_path):
    folder = lay_out_zebra(tmp_path / "zebra")
    assert "model-code-unproven" in found(folder)
    ids = findings(doctor, folder).keys()
    assert {"tokenizer-init-order", "remote-code-transformers-5", "runaway-or-garbage-output"} <= ids
    assert "model-code-unproven" not in ids


def test_check_holds_the_weights_against_the_rows_sizes(doctor, tmp_path):
    folder = lay_out_zebra(tmp_path / "zebra")
    edit_json(folder / "config.json", words=120, depth=3)
    report = json.dumps(findings(doctor, folder))
    assert "lexicon.weight is 128x32, but config.json has words=120" in report
    assert "the weights have 2 layers, but config.json has 3" in report


def test_fix_gives_it_its_stop_ids_and_no_other_familys_repairs(doctor, zebra):
    assert json.loads((zebra / "config.json").read_bytes())["eos_token_id"] == [126, 127]
    assert not [id for id, finding in findings(doctor, zebra).items() if finding["severity"] == "error"]
    code = (zebra / "tokenization_zebra.py").read_text() + (zebra / "configuration_zebra.py").read_text()
    assert "supply_standard_names" not in code  # which would set its `vocab_size` to None
    assert not re.search("read_added_tokens|split_inside_words|decode_padding_rows|batch_encode_plus", code)


@pytest.mark.parametrize("is_named", [True, False], ids=["beside the model", "by its published name"])
def test_lora_is_aimed_at_its_layers(doctor, zebra, tmp_path, is_named):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    doctor("fix", *([zebra, script] if is_named else [script]), "--apply", "--unsafe")
    assert 'target_modules=["mixer", "widen", "narrow", "readout"]' in script.read_text()
    assert 'LoraConfig(target_modules=["mixer"], r=4)' in script.read_text()


def test_a_large_one_is_shrunk_and_passes_its_rehearsal(doctor, zebra, tmp_path):
    folder = Path(shutil.copytree(zebra, tmp_path / "large", ignore=shutil.ignore_patterns("*.safetensors")))
    edit_json(folder / "config.json", width=65536, depth=96)
    report = json.loads(doctor("rehearse", folder, "--trust-remote-code", "--format", "json"))
    assert {stage["status"] for stage in report["stages"]} == {"passed"}


@pytest.mark.parametrize("reads_bit", [True, False])
def test_quantize_packs_its_blocks(tmp_path, reads_bit):
    if not reads_bit and installed("transformers", "<4.38"):
        pytest.skip("transformers has no place for a quantizer")
    doctor = doctor_with(ROW.replace("bit=True", f"bit={reads_bit}"), tmp_path)
    folder, out = lay_out_zebra(tmp_path / f"zebra_{reads_bit}"), tmp_path / f"zebra_int8_{reads_bit}"
    doctor("fix", folder, "--apply")
    assert ("use_own_layers" in (folder / "modeling_zebra.py").read_text()) == reads_bit
    doctor("quantize", folder, "--out", out, "--bits", 8)
    stored, expected = load_file(out / "model.safetensors"), load(folder)
    packed = {name for name, tensor in stored.items() if tensor.dtype == torch.int8}
    assert packed == {f"stripes.{index}.{name}.weight" for index in range(2) for name in MATRICES}
    for name in packed:
        weight, rounded = expected.get_parameter(name), unpack_by_the_book(stored[name], stored[f"{name}_scale"], 8)
        assert_close(rounded.float(), weight.data, float(weight.data.abs().max()) / 127)
        weight.data = rounded.float()
    assert_close(logits(load_as_saved(out), IDS), logits(expected, IDS))


def test_merge_gives_the_adapters_logits(doctor, zebra, tmp_path):
    adapted = randomise_lora(add_lora(load(zebra), target_modules=["mixer", "narrow"]))
    adapted.save_pretrained(str(tmp_path / "adapter"))
    doctor("merge", zebra, tmp_path / "adapter", "--out", tmp_path / "zebra_merged")
    assert (logits(adapted, IDS) - logits(load(zebra), IDS)).abs().max() > 0.1
    assert_close(logits(load(tmp_path / "zebra_merged"), IDS), logits(adapted, IDS))


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"model_type": "chatglm", "position_encoding_2d": True}, "ChatGLM-6B"),
        ({"padded_vocab_size": 65024}, "ChatGLM2"),
        ({"model_type": "glm4"}, "GLM-4-0414"),
        ({"model_type": "glm4_moe"}, "native GLM"),
        ({"model_type": "qwen3"}, "Qwen"),
        ({"model_type": "xglm"}, ""),
    ],
)
def test_the_row_of_a_config(config, name):
    assert family_of(config).name == name


def test_each_row_has_a_name_of_its_own_and_lora_targets_among_its_layers():
    assert len({family.name for family in FAMILIES}) == len(FAMILIES)
    for family in FAMILIES:
        assert {*family.layers.lora} <= {*family.layers.linears}, family.name
        assert bool(family.code_names) == bool(family.tokenizer_name), family.name


# Names that also belong to transformers, to another library or to plain English.
NOT_A_FAMILYS = {"dense", "h", "layers", "blocks", "score", "classifier", "shared", "embedding", "embeddings"}
NOT_A_FAMILYS |= {"tiktoken", "tokenizer.json", "tokenizer.model", "bos_token_id", "</s>", *sum(UNKNOWN.sizes, ())}
# The table, the code that is copied into models, and the words and log clues of failures.
MAY_NAME_FAMILIES = ("common/families.py", "common/chat_templates.py", "gguf/llama_cpp.py", "/runtime/", "/signatures/")
MESSAGES = ("Text", "DoctorError", "repair", "refusal", "ValueError")
KNOWN = {
    *((file, "llama") for file in ("engines.py", "programs.py", "quantizations.py")),  # llama.cpp and Ollama
    ("programs.py", "chatglm"),  # chatglm.cpp
    ("foreign_tokenizer.py", "num_image_tokens"),  # the setting that this check is about
    ("quantization.py", "baichuan"),  # in the released ids of two failures
    ("model.py", "seq_length"),  # which llama.cpp reads from a converted config
    # transformers' own layout, which `convert` writes and in which it stacks experts
    *(("model.py", name) for name in ("embed_tokens", "o_proj", "gate_up_proj", "down_proj", "lm_head")),
    *(("base_model.py", name) for name in ("gate_proj", "up_proj", "gate_up_proj")),
    *(("names.py", name) for name in ("gate_proj", "up_proj", "down_proj")),
    *(("unstack.py", name) for name in ("gate_up_proj", "down_proj")),
    ("blockwise.py", "gate_proj"),
    ("tables.py", "lm_head"),
}


def names_in_the_table():
    names = set()
    for family in (*FAMILIES, UNKNOWN):
        prompt, layers = family.prompt, family.layers
        names |= {family.name, family.model_type, family.mark, prompt.builder, layers.head}
        names |= {*layers.linears, *layers.embeddings, *layers.task_heads, *sum(family.sizes, ())}
        names |= {*prompt.start, *prompt.markers, *prompt.stops, *prompt.helpers, *prompt.marker_ids}
        names |= {*family.tokenizer_marks, *family.owners, *family.vocabulary_files}
    return names - NOT_A_FAMILYS - {""}


def texts_in_logic(node):
    """String literals, other than docstrings and messages."""
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if is_docstring or (isinstance(node, ast.Call) and ast.unparse(node.func) in MESSAGES):
        return
    if isinstance(node, ast.Constant) and isinstance(node.value, (str, bytes)):
        yield node.value if isinstance(node.value, str) else node.value.decode("latin-1")
    for child in ast.iter_child_nodes(node):
        yield from texts_in_logic(child)


def family_names_in(code):
    exact = "|".join(map(re.escape, sorted(names_in_the_table(), key=len, reverse=True)))
    anywhere = "|".join({family.model_type for family in WITH_CODE})
    pattern = re.compile(rf"(?<![\w-])(?:{exact})(?![\w-])|(?i:{anywhere})")
    is_prose = re.compile(r"^glm-doctor |[a-z]+ [a-z]+ [a-z]+|[\u4e00-\u9fff]").search
    return {name for text in texts_in_logic(ast.parse(code)) if not is_prose(text) for name in pattern.findall(text)}


def test_no_logic_outside_the_table_names_a_family():
    planted = 'if kind.startswith("chatglm_") or re.search(r"W_pack|<sop>", name): raise DoctorError("GLM-4", "")'
    assert family_names_in(planted) == {"chatglm", "W_pack", "<sop>"}
    packages = (Path(*package.__path__) for package in (glm_doctor, glm_doctor_fixes, glm_doctor_quant))
    files = [path for package in packages for path in package.rglob("*.py")]
    logic = [path for path in files if not any(part in path.as_posix() for part in MAY_NAME_FAMILIES)]
    named = {(path.name, name) for path in logic for name in family_names_in(path.read_bytes())}
    assert sorted(named - KNOWN) == []
