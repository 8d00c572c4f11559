"""Single stages of the rehearsal, in this process: each passes a sound model, and catches a silent fault."""

import json

import pytest
import tokenizers
import transformers

from glm_doctor.rehearsal import stages
from glm_doctor.rehearsal.checks import NotTestableError, WrongResultError
from glm_doctor.rehearsal.child import stages_of
from glm_doctor.rehearsal.image_stage import image
from glm_doctor.rehearsal.tokenizer_stage import tokenize
from glm_doctor.rehearsal.twin_folder import lay_out_twin, shrunk
from glm_doctor.rehearsal.twin_model import Twin
from support.models import edit, edit_json, lay_out, repair
from support.using import installed


@pytest.fixture
def twin_of(tmp_path_factory):
    def make(folder):
        root = tmp_path_factory.mktemp("twin")  # transformers 4 caches code by the folder's name
        lay_out_twin(folder, root / root.name, True)
        return Twin(root / root.name, True)

    return make


def image_stage(twin):
    twin.write_weights()
    return image(twin)


def test_a_vision_model_with_its_own_code(tmp_path, twin_of):
    folder = lay_out("glm4v", tmp_path / "model")
    # At full size, with the count of image tokens in its code.
    edit_json(folder / "config.json", vision_config={"image_size": 160, "patch_size": 2})
    edit(folder / "modeling_chatglm.py", "new_full([count_patches(self.config)]", "new_full([1600]")
    with pytest.raises(WrongResultError) as lost:
        image_stage(twin_of(repair(folder, without=("keep-images-in-batches",))))
    assert lost.value.id == "image-lost-in-padded-batch"
    twin = twin_of(repair(folder))
    image_stage(twin)
    assert "image" in stages_of(twin.folder)


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        ("visual.py", "tokens, ", "tokens.detach(), ", "gets no gradient"),
        ("visual.py", "tokens, ", "tokens * 0, ", "does not change the loss"),
        ("modeling_chatglm.py", '"images": images,', '"images": None,', "generation does not see"),
    ],
)
def test_a_tower_that_is_cut_off(tmp_path, twin_of, file, old, new, words):
    folder = repair(lay_out("glm4v", tmp_path / "model"))
    edit(folder / file, old, new)
    with pytest.raises(WrongResultError) as wrong:
        image_stage(twin_of(folder))
    assert words in wrong.value.text.en


@pytest.mark.skipif(not hasattr(transformers, "Glm4vConfig"), reason="transformers has no GLM-4.1V")
@pytest.mark.parametrize("is_flat", [True, False])
def test_a_native_vision_model(tmp_path, twin_of, is_flat):
    text = {"hidden_size": 4096, "intermediate_size": 13696, "num_hidden_layers": 40, "vocab_size": 128}
    text |= {"num_attention_heads": 32, "num_key_value_heads": 2, "partial_rotary_factor": 0.5}
    text |= {"rope_scaling": {"type": "default", "mrope_section": [8, 12, 12]}}
    tower = {"hidden_size": 1536, "depth": 24, "num_heads": 12, "out_hidden_size": 4096, "intermediate_size": 13696}
    ids = {"image_token_id": 100, "image_start_token_id": 101, "image_end_token_id": 102}
    settings = text if is_flat else {"text_config": text}
    edit_json(tmp_path / "config.json", model_type="glm4v", vision_config=tower, **ids, **settings)
    assert "the tower learns" in image_stage(twin_of(tmp_path)).en


EMPTIES_A_BUFFER = """
build, load = ChatGLMModel.__init__, ChatGLMForConditionalGeneration.from_pretrained.__func__


def with_table(self, config):
    build(self, config)
    self.register_buffer("table", torch.arange(4.0), persistent=False)


def loaded(cls, *args, **kwargs):
    model = load(cls, *args, **kwargs)
    model.transformer.table = torch.arange(4.0) * {kept}
    return model


ChatGLMModel.__init__, ChatGLMForConditionalGeneration.from_pretrained = with_table, classmethod(loaded)
"""


def test_a_computed_buffer_that_loading_leaves_empty(tmp_path, twin_of):
    def twin(kept):
        folder = repair(lay_out("glm4", tmp_path / str(kept)))
        with (folder / "modeling_chatglm.py").open("a") as code:
            code.write(EMPTIES_A_BUFFER.format(kept=kept))
        return twin_of(folder)

    stages.load(twin(1))
    with pytest.raises(WrongResultError) as wrong:
        stages.load(twin(0))
    assert wrong.value.text.en == "loading does not compute transformer.table"


LOWERCASING = """
import tokenizers
from transformers import PreTrainedTokenizerFast


class OwnTokenizer(PreTrainedTokenizerFast):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
"""


def test_a_fast_tokenizer_that_differs_from_its_file(tmp_path, twin_of):
    tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, [])).save(
        str(tmp_path / "tokenizer.json")
    )
    edit_json(tmp_path / "config.json", model_type="llama")
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    tokenize(twin_of(tmp_path))
    (tmp_path / "tokenization_own.py").write_text(LOWERCASING)
    classes = {"AutoTokenizer": [None, "tokenization_own.OwnTokenizer"]}
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="OwnTokenizer", auto_map=classes)
    with pytest.raises(WrongResultError) as wrong:
        tokenize(twin_of(tmp_path))
    assert "own files" in wrong.value.text.en


def test_settings_that_a_tokenizer_loses(tmp_path, twin_of):
    folder = repair(lay_out("baichuan", tmp_path / "baichuan"))
    edit_json(folder / "tokenizer_config.json", add_bos_token=True, bos_token="<s>")
    tokenize(twin_of(folder))
    edit(folder / "tokenization_baichuan.py", "[1] * self.add_bos_token + ", "")
    unsaved = repair(lay_out("glm4v", tmp_path / "glm4v"), without=("save-tokenizer-whole",))
    for faulty, words in ((folder, "add_bos_token=True is ignored"), (unsaved, "a saved tokenizer loses image_size")):
        with pytest.raises(WrongResultError) as wrong:
            tokenize(twin_of(faulty))
        assert wrong.value.text.en == words


@pytest.mark.skipif(not installed("transformers", ">=5"), reason="earlier releases add no pad token")
def test_a_pad_token_that_no_setting_names(tmp_path, twin_of, monkeypatch):
    monkeypatch.setattr("glm_doctor.rehearsal.tokenizer_stage.TEXTS", ["fox", "ox"])
    monkeypatch.setattr("glm_doctor.rehearsal.twin_model.TEXTS", ["fox", "ox"])
    monkeypatch.setattr("glm_doctor.rehearsal.tokenizer_stage.MIXED_TEXT", "fox")
    folder = lay_out("okapi-neox", tmp_path / "model")
    with pytest.raises(WrongResultError) as wrong:
        tokenize(twin_of(folder))
    assert "no setting names" in wrong.value.text.en
    tokenize(twin_of(repair(folder)))


def test_features_that_the_code_never_had_are_no_failure(tmp_path, twin_of):
    folder = lay_out("okapi", tmp_path / "model")
    edit(folder / "modeling_okapi.py", "def _reorder_cache", "def unused")
    edit(
        folder / "modeling_okapi.py",
        "if inputs_embeds is None else inputs_embeds",
        "if inputs_embeds is None else no()",
    )
    with (folder / "modeling_okapi.py").open("a") as code:
        code.write("\n\ndef no():\n    raise NotImplementedError\n")
    twin = twin_of(repair(folder))
    twin.write_weights()
    assert "no beam search" in stages.generate(twin).en
    with pytest.raises(NotTestableError):
        stages.p_tuning(twin)


def test_a_twin_is_small_under_other_makers_names():
    config = {"d_model": 3072, "n_heads": 24, "n_layers": 32, "attn_config": {"kv_n_heads": 8, "alibi_bias_max": 8}}
    small = {"d_model": 64, "n_heads": 4, "n_layers": 2, "attn_config": {"kv_n_heads": 2, "alibi_bias_max": 8}}
    assert shrunk(config) == small


def test_a_twin_has_a_rope_factor_for_each_frequency():
    config = {"hidden_size": 3072, "num_attention_heads": 32, "rope_scaling": {"long_factor": [2.0] * 48}}
    assert len(shrunk(config)["rope_scaling"]["long_factor"]) == 8
    assert len(shrunk(config | {"qk_rope_head_dim": 96})["rope_scaling"]["long_factor"]) == 48


def test_a_text_model_has_no_image_stage(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vision_config": None}))
    assert "image" not in stages_of(tmp_path)
