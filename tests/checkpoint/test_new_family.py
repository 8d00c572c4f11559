"""One row in the family table is all that `quantize` and `merge` need of a new family."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from glm_doctor.checkpoints import quantize
from glm_doctor_quant.common.text import DoctorError
from support.models import unpack_by_the_book
from support.using import assert_close, run_python

# The table is read at import, so the row goes into its source, in a process of its own.
WITH_THE_ROW = """
from glm_doctor_quant.common import families
row = '''Family(
    "Heron", "heron", lineage="heron[12]", sizes=Sizes(vocabulary=("n_words",)), vocabulary_files=("heron.words",),
    layers=Layers(attention=("mix",), mlp_in=("widen",), blocks="stages", embeddings=("lookup",), head="readout"),
),'''
source = Path(families.__file__).read_text(encoding="utf-8")
exec(source.replace("\\nFAMILIES = (", "\\nFAMILIES = (" + row), vars(families))

from glm_doctor.checkpoints import DoctorError, merge, quantize
home = Path(sys.argv[1])
quantize(home / "heron1", home / "int8", bits=8)
merge(home / "heron1", home / "lora", home / "merged")
try:
    merge((home / "heron1").rename(home / "heron2"), home / "lora", home / "wrong")
except DoctorError as error:
    print(error)
"""
MIX, WIDEN, OTHER, LOOKUP = (
    f"model.{name}.weight" for name in ("stages.0.mix", "stages.0.widen", "stages.0.route", "lookup")
)


def test_a_made_up_family(tmp_path):
    torch.manual_seed(0)
    base, lora = tmp_path / "heron1", tmp_path / "lora"
    base.mkdir(), lora.mkdir()
    floats = {MIX: torch.randn(24, 8), WIDEN: torch.randn(16, 8), OTHER: torch.randn(4, 8), LOOKUP: torch.randn(10, 8)}
    save_file(floats, base / "model.safetensors")
    (base / "config.json").write_text(json.dumps({"model_type": "heron", "n_words": 10}))
    # The adapter changes a layer, and the head, which the checkpoint leaves out because it is tied.
    factors = {"model.stages.0.mix": (torch.randn(2, 8), torch.randn(24, 2))}
    factors["readout"] = (torch.randn(2, 8), torch.randn(10, 2))
    tensors = {
        f"base_model.model.{module}.lora_{letter}.weight": factor
        for module, pair in factors.items()
        for letter, factor in zip("AB", pair)
    }
    save_file(tensors, lora / "adapter_model.safetensors")
    settings = {"r": 2, "lora_alpha": 2, "target_modules": ["mix", "readout"], "base_model_name_or_path": "a/Heron1"}
    (lora / "adapter_config.json").write_text(json.dumps(settings))
    (lora / "tokenizer_config.json").write_text('{"eos_token": "end"}')
    (lora / "heron.words").write_text("end")
    with pytest.raises(DoctorError, match="no layers that glm-doctor can quantize"):
        quantize(base, tmp_path / "without the row", bits=8)

    assert "it was trained on a/Heron1" in run_python(WITH_THE_ROW, tmp_path).stdout

    stored = load_file(tmp_path / "int8/model.safetensors")
    assert stored.keys() - floats.keys() == {f"{MIX}_scale", f"{WIDEN}_scale"}
    for name in (MIX, WIDEN):
        assert (unpack_by_the_book(stored[name], stored[f"{name}_scale"], 8) - floats[name]).abs().max() < 0.03
    merged = load_file(tmp_path / "merged/model.safetensors")
    for (module, (down, up)), before in zip(factors.items(), (MIX, LOOKUP)):
        assert_close(merged[f"{module}.weight"], floats[before] + up @ down)
    assert torch.equal(merged[LOOKUP], floats[LOOKUP])
    assert json.loads((tmp_path / "merged/config.json").read_bytes())["tie_word_embeddings"] is False
    assert (tmp_path / "merged/heron.words").read_text() == "end"
