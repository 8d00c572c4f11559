"""Models that have no row in the family table are repaired by the shape of their code."""

import ast
import sys

import pytest
import torch
import transformers

from glm_doctor_fixes.folder import Folder, read_files
from glm_doctor_fixes.patches import honour_marker_settings
from glm_doctor_fixes.plan import open_defects
from glm_doctor_fixes.runtime.tool_calls import read_argument
from support import journeys
from support.models import edit, edit_json, lay_out, repair
from support.using import (
    assert_close,
    bitsandbytes_runs_on_cpu,
    doctor_json,
    found,
    installed,
    load,
    load_as_saved,
    logits,
    prompt,
)

JOURNEYS = (
    journeys.load_weights,
    journeys.load_with_device_map,
    journeys.compute_as_built,
    journeys.generate,
    journeys.generate_batch,
    journeys.generate_without_cache,
    journeys.beam_search,
    journeys.lora_then_generate,
    journeys.save_with_tied_head,
    journeys.save_tokenizer,
)


def defects(folder):
    return {(defect.id, defect.form) for _, defect in open_defects(Folder(read_files(folder)))}


@pytest.mark.parametrize("journey", JOURNEYS, ids=lambda journey: journey.__name__)
@pytest.mark.parametrize("name", ["okapi", "okapi-cache"])
def test_repaired_model(model_folder, name, journey):
    journeys.needs(name == "okapi" or installed("transformers", ">=4.36"))
    torch.manual_seed(0)
    journey(model_folder(name))


def test_a_base_class_that_prepares_for_generation(tmp_path, model_folder):
    journeys.generate_batch(model_folder("okapi-base"))
    folder = lay_out("okapi-base", tmp_path / "model")
    assert Folder(read_files(folder)).generators
    edit(folder / "modeling_okapi.py", "def get_output_embeddings", "def no_head")
    assert not Folder(read_files(folder)).generators


def test_a_switch_that_nothing_reads_still_does_no_harm(tmp_path, model_folder):
    model = load(model_folder("okapi-base"))
    model.gradient_checkpointing_enable()
    assert model.is_gradient_checkpointing
    folder = lay_out("okapi-base", tmp_path / "model")
    edit(
        folder / "modeling_okapi.py",
        "        return x + self.gain",
        "        self.gradient_checkpointing\n        return x + self.gain",
    )
    assert ("gradient-checkpointing-old-signature", "") in defects(folder)


def test_chat_streams_without_the_package(model_folder):
    model, ids = load(model_folder("okapi")), prompt(model_folder("okapi"))
    settings, reply = transformers.GenerationConfig(**journeys.GREEDY), journeys.step_by_step(model, ids)[0][-6:]
    assert [*model.chat(ids, settings, stream=True)] == model.chat(ids, settings) == reply


def test_a_table_is_exact_again_when_the_model_is_widened(model_folder):
    folder = model_folder("okapi")
    narrow = load_as_saved(folder, torch_dtype=torch.bfloat16)
    assert narrow.turns.angles.dtype == torch.bfloat16
    assert torch.equal(narrow.float().turns.angles, load(folder).turns.angles.cpu())


def test_rope_scaling_is_used_and_saved_as_config_json_has_it(tmp_path, model_folder):
    folder = lay_out("okapi", tmp_path / "stretched")
    edit_json(folder / "config.json", rope_scaling={"type": "linear", "factor": 2.0})
    model = load(repair(folder))
    assert_close(2 * model.turns.angles, load(model_folder("okapi")).turns.angles)
    with journeys.saved(model) as copy:
        assert load(copy).config.rope_scaling == {"type": "linear", "factor": 2.0}


def test_an_undeclared_head_is_tied_as_it_once_was(tmp_path):
    folder = lay_out("okapi", tmp_path / "undeclared")
    edit(folder / "modeling_okapi.py", '    _tied_weights_keys = ["lm_head.weight"]\n', "")
    journeys.save_with_tied_head(repair(folder))


def test_sdpa_in_the_settings_of_code_that_lacks_it(tmp_path, model_folder):
    folder, ids = lay_out("okapi", tmp_path / "sdpa"), prompt(model_folder("okapi"))
    edit_json(folder / "config.json", attn_implementation="sdpa")
    assert ("remote-code-transformers-5", "sdpa-undeclared") in defects(folder)
    assert_close(logits(load(repair(folder)), ids), logits(load(model_folder("okapi")), ids))


def test_sampling_settings_are_saved_as_published(tmp_path, model_folder):
    assert found(lay_out("okapi", tmp_path / "model"))["sampling-settings-refused"] == "warning"
    model = load(model_folder("okapi"))
    model.generation_config.pad_token_id = 0  # as Trainer does
    with journeys.saved(model) as copy:
        assert load(copy).generation_config.top_p == 0.8
    edit_json(tmp_path / "model/generation_config.json", do_sample=True)
    assert "sampling-settings-refused" not in found(tmp_path / "model")


def test_a_cache_that_training_left_empty(model_folder):
    def step(folder):
        return load(folder).train()(prompt(folder), use_cache=True).logits

    broken = model_folder("okapi-flash", without=("skip-empty-cache",))
    assert "checkpointing-empties-cache" in found(broken)
    with pytest.raises(IndexError):
        step(broken)
    assert_close(step(model_folder("okapi-flash")), step(model_folder("okapi")))


@pytest.mark.parametrize("name", ["okapi-fast", "okapi-llama"])
def test_fast_tokenizer(model_folder, name):
    journeys.encode_as_its_file(model_folder(name))


def test_settings_that_agree_with_tokenizer_json_change_nothing(tmp_path):
    folder = lay_out("okapi-llama", tmp_path / "model")
    assert ("tokenizer-output-drift", "markers-in-settings") in defects(folder)
    edit_json(folder / "tokenizer_config.json", add_bos_token=False)
    assert ("tokenizer-output-drift", "markers-in-settings") not in defects(folder)


def test_the_pre_flight_keeps_the_start_token(tmp_path, monkeypatch):
    module, said = pytest.importorskip("transformers.tokenization_utils_tokenizers"), []
    monkeypatch.setattr(module, "TokenizersBackend", type("Own", (module.TokenizersBackend,), {}))
    honour_marker_settings(module, lambda: said.append(True))
    folder = lay_out("okapi-llama", tmp_path / "model")
    assert (module.TokenizersBackend.from_pretrained(folder).encode("a"), said) == ([1, 3, 4], [True])
    edit_json(folder / "config.json", auto_map=...)
    assert module.TokenizersBackend.from_pretrained(folder).encode("a") == [3, 4]


def test_the_first_baichuans_quantize(tmp_path):
    folder = lay_out("baichuan", tmp_path / "first")
    edit(folder / "modeling_baichuan.py", "quantize_online(", "QLinear(")
    journeys.quantize(repair(folder))


def test_an_import_with_no_stand_in_is_reported(tmp_path):
    folder = lay_out("okapi", tmp_path / "model")
    edit(folder / "modeling_okapi.py", "import CausalLMOutputWithPast", "import CausalLMOutputWithPast, Gone")
    assert found(repair(folder))["remote-code-name-removed"] == "error"


def test_a_familys_number_of_rows_is_no_mark_of_it(tmp_path):
    folder = lay_out("okapi", tmp_path / "model")
    edit_json(folder / "config.json", vocab_size=65024)  # as both ChatGLM2 and Falcon have
    assert Folder(read_files(folder)).fitting_tokenizers == []


def test_a_linear_layer_of_its_own_is_quantized(tmp_path):
    folder = lay_out("okapi", tmp_path / "linear")
    own = "class Own(nn.Linear):\n    def forward(self, x):\n        return x @ self.weight.T\n\n\nclass Turns"
    edit(folder / "modeling_okapi.py", "class Turns", own)
    edit(folder / "modeling_okapi.py", "c_proj = nn.Linear", "c_proj = Own")
    scaled = (folder / "modeling_okapi.py").read_bytes().replace(b"weight.T", b"weight.T * 2")
    assert "own-linear" not in {defect.form for _, defect in open_defects(Folder({"modeling_okapi.py": scaled}))}
    journeys.needs(bitsandbytes_runs_on_cpu())
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = load_as_saved(repair(folder), quantization_config=settings, device_map={"": "cpu"})
    assert type(model.h[0].c_proj).__name__ == "Linear4bit"


@pytest.mark.parametrize("model", ["llama", "bloom"])
def test_the_mask_makers_of_a_built_in_model(tmp_path, model):
    """On a release that still has them, this tests the originals."""
    folder = lay_out("okapi", tmp_path / f"masks_of_{model}")
    line = f"from transformers.models.{model}.modeling_{model} import _expand_mask, _make_causal_mask\n"
    edit(folder / "modeling_okapi.py", "from torch import nn\n", f"from torch import nn\n{line}")
    module = sys.modules[type(load(repair(folder))).__module__]
    dtype, blocked = ([torch.float16], -65504) if model == "llama" else ([], True)
    padding = module._expand_mask(torch.tensor([[0, 1, 1]]), *dtype, 2)
    assert padding.tolist() == [[[[blocked, 0, 0]] * 2]]
    causal = module._make_causal_mask((2, 2), *dtype, torch.device("cpu"), 1)
    assert causal.tolist() == [[[[0, 0, blocked], [0, 0, 0]]]] * 2


def test_a_mask_maker_of_unknown_meaning_gets_no_stand_in(tmp_path):
    folder = lay_out("okapi", tmp_path / "model")
    line = "from transformers.models.gpt2.modeling_gpt2 import _expand_mask\n"
    edit(folder / "modeling_okapi.py", "from torch import nn\n", f"from torch import nn\n{line}")
    assert found(repair(folder))["remote-code-name-removed"] == "error"


@pytest.mark.parametrize("named_in", [None, "tokenizer_config.json", "special_tokens_map.json"])
def test_a_tokenizer_pads_only_with_a_token_that_its_files_name(tmp_path, named_in):
    folder = lay_out("okapi-neox", tmp_path / "model")
    if named_in:
        edit_json(folder / named_in, pad_token="</s>")
    assert (("tokenizer-output-drift", "default-pad-token") in defects(folder)) == (not named_in)
    tokenizer = journeys.load_tokenizer(repair(folder))
    assert tokenizer.pad_token_id == (2 if named_in else None)


def test_no_repair_reaches_the_library(model_folder):
    journeys.needs(installed("transformers", ">=5"))
    journeys.generate(model_folder("okapi-cache"))
    assert not hasattr(transformers.DynamicCache, "from_legacy_cache")
    assert not hasattr(transformers.PreTrainedModel, "get_head_mask")
    assert not hasattr(transformers.utils, "is_torch_fx_available")
    assert not torch.nn.Linear(2, 2).weight.is_meta


@pytest.mark.skipif(installed("transformers", "<4.36"), reason="it has no cache objects")
def test_check_and_fix_call_it_unproven(tmp_path):
    folder = lay_out("okapi-cache", tmp_path / "model")
    expected = {"model-code-unproven", "remote-code-name-removed", "stream-package-unusable", "cache-method-removed"}
    before = found(folder)
    assert expected <= before.keys()
    assert (before["remote-code-name-removed"] == "error") == installed("transformers", ">=5")
    left = {finding["id"]: finding["remedy"] for finding in doctor_json("fix", folder, "--apply")["findings"]}
    assert expected & left.keys() == {"model-code-unproven"}
    assert "glm-doctor rehearse" in left["model-code-unproven"]
    assert "model-code-unproven" not in found(lay_out("baichuan", tmp_path / "known"))


@pytest.mark.parametrize(("name", "is_ported"), [("LlamaForCausalLM", True), ("OkapiForCausalLM", False)])
def test_a_native_port_is_named_first(tmp_path, name, is_ported):
    folder = lay_out("okapi", tmp_path / "model")
    edit_json(folder / "config.json", model_type="llama")
    for file in ("config.json", "modeling_okapi.py"):
        edit(folder / file, "OkapiForCausalLM", name)
    assert (next(iter(found(folder))) == "native-port-exists") == is_ported


ON_5 = "remote-code-transformers-5"
# A defect, and the changes to the modeling file or the config that make the code healthy.
HEALTHY = [
    ((ON_5, "tied-keys-in-a-list"), "modeling", '["lm_head.weight"]', '{"lm_head.weight": "wte.weight"}'),
    ((ON_5, "own-rope-scaling"), "configuration", "self.rope_scaling =", "self.rope_parameters ="),
    ((ON_5, "removed-member"), "modeling", "self.get_head_mask", "own", "config.pad_token_id", "0"),
    (
        (ON_5, "computed-table"),
        "modeling",
        ".to(torch.get_default_dtype())",
        "",
        "(self, module):",
        "(self, module):\n        fill(module.angles, module.gain)",
    ),
    (("weights-reinitialised", "draws-children"), "modeling", "module.named_parameters()", "()"),
    (("remote-code-name-removed", ""), "modeling", "transformers.utils import is", ".maths import is"),
    (("stream-package-unusable", ""), "modeling", "transformers_stream_generator.main", ".maths"),
    (("cache-method-removed", "usable-length"), "modeling", "get_usable_length(x.shape[1])", "get_seq_length()"),
]


@pytest.mark.parametrize("case", HEALTHY, ids=lambda case: ":".join(case[0]))
def test_near_miss(tmp_path, case):
    defect, file, *changes = case
    folder = lay_out("okapi-cache", tmp_path / "model")
    assert defect in defects(folder)
    for old, new in zip(changes[::2], changes[1::2]):
        edit(folder / f"{file}_okapi.py", old, new)
    assert not Folder(read_files(folder)).unreadable
    assert defect not in defects(folder)


def test_a_script_that_defines_a_model_is_not_repaired_as_one(tmp_path):
    code = (lay_out("okapi", tmp_path / "model") / "modeling_okapi.py").read_bytes()
    assert Folder({"modeling_okapi.py": code}).model_code
    assert not Folder({"train.py": code}).model_code


def test_a_tool_calls_arguments_are_not_run(tmp_path):
    folder = lay_out("okapi", tmp_path / "model")
    with (folder / "tokenization_zebra.py").open("a") as file:
        file.write("\n\ndef argument(node):\n    import ast\n\n    return eval(ast.unparse(node))\n")
    tokenizer = journeys.load_tokenizer(repair(folder))
    argument = sys.modules[type(tokenizer).__module__].argument
    assert argument(ast.parse("60 * 60 + 2 ** -1")) == 3600.5
    with pytest.raises(ValueError, match="malformed"):
        argument(ast.parse("1 + len('ran')"))


@pytest.mark.parametrize("code", ["9 ** 9 ** 9", "'a' * 10", "'%s' % 1"])
def test_arithmetic_that_could_fill_the_memory_is_refused(code):
    with pytest.raises(ValueError, match="plain arithmetic"):
        read_argument(code)
