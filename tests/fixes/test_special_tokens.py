"""Assigning the special tokens that ChatGLM2 and 3 have as fixed properties."""

import copy
import json

import pytest
import transformers

from glm_doctor_fixes.folder import Folder, read_files
from glm_doctor_fixes.plan import open_defects
from support.journeys import assign_tokens, saved
from support.models import edit, lay_out, repair
from support.using import load_tokenizer

ID = "tokenizer-special-token-no-setter"
NAMES = ("unk_token", "pad_token", "eos_token")


def ids(tokenizer):
    return tokenizer.pad_token_id, tokenizer.convert_tokens_to_ids(tokenizer.eos_token)


def with_setters(folder, body):
    setters = "".join(f"    @{name}.setter\n    def {name}(self, value):\n        {body}\n\n" for name in NAMES)
    edit(folder / "tokenization_chatglm.py", "    def get_vocab", f"{setters}    def get_vocab")
    return folder


@pytest.mark.parametrize(("key", "value"), [("pad_token", "</s>"), ("pad_token_id", 2)])
def test_padding_with_the_end_token(model_folder, key, value):
    tokenizer = load_tokenizer(model_folder("glm2"))
    text, untouched = tokenizer.encode("my </s> box"), copy.deepcopy(tokenizer)
    setattr(tokenizer, key, value)
    with saved(tokenizer) as folder:
        for each in (tokenizer, load_tokenizer(folder)):
            assert (each.pad_token, each(["my", "my box"], padding=True)["input_ids"][0][0]) == ("</s>", 2)
            assert each.encode("my </s> box") == text
    assert ids(untouched) == ids(load_tokenizer(model_folder("glm2"))) == (0, 2)


def test_the_id_of_a_token_that_is_not_fixed(model_folder):
    tokenizer = load_tokenizer(model_folder("glm2"))
    tokenizer.bos_token_id = 1
    assert (tokenizer.bos_token, tokenizer.bos_token_id) == ("<s>", 1)


def test_keywords(model_folder):
    folder = model_folder("glm2")
    given = {"pad_token": "</s>", "eos_token": "<stop>"}
    loaded = transformers.AutoTokenizer.from_pretrained(str(folder), trust_remote_code=True, **given)
    for tokenizer in (loaded, type(loaded)(str(folder / "tokenizer.model"), **given)):
        assert (tokenizer.pad_token_id, tokenizer.eos_token_id) == (2, tokenizer.vocab_size)
    with saved(loaded) as again:
        assert ids(type(loaded).from_pretrained(str(again), pad_token="<unk>")) == (0, loaded.vocab_size)


def test_values_saved_while_assignments_were_ignored_stay_ignored(tmp_path):
    folder = repair(lay_out("glm2", tmp_path / "stale_tokens"))
    stale, path = {"pad_token": "</s>", "eos_token": "<|user|>"}, folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | stale))
    (folder / "special_tokens_map.json").write_text(json.dumps(stale))
    tokenizer = load_tokenizer(folder)
    assert (ids(tokenizer), len(tokenizer)) == ((0, 2), tokenizer.vocab_size)
    tokenizer.unk_token = "<s>"
    with saved(tokenizer) as again:
        assert (ids(load_tokenizer(again)), load_tokenizer(again).unk_token_id) == ((0, 2), 1)


def test_what_has_no_id_is_refused(model_folder):
    tokenizer = load_tokenizer(model_folder("glm2"))
    with pytest.raises(ValueError, match="has the id 999"):
        tokenizer.pad_token_id = 999
    with pytest.raises(ValueError, match="assign pad_token_id"):
        tokenizer.pad_token = 2
    tokenizer.eos_token = "<stop>"
    with pytest.raises(ValueError, match="not in the vocabulary"):
        tokenizer.eos_token_id  # noqa: B018
    tokenizer.add_tokens(["<stop>"])
    assert tokenizer.eos_token_id == tokenizer.vocab_size


def test_setters_that_drop_the_value(tmp_path):
    assign_tokens(repair(with_setters(lay_out("glm2", tmp_path / "dropping"), "print('not supported')")))


def test_such_setters_leave_text_split_as_it_was(tmp_path):
    def encoded(name, without):
        folder = with_setters(lay_out("glm2", tmp_path / name), "print('not supported')")
        edit(folder / "tokenizer_config.json", '"tokenizer_class"', '"eos_token": "</s>", "tokenizer_class"')
        return load_tokenizer(repair(folder, without)).encode("box</s>")

    assert encoded("assignable", ()) == encoded("as_published", ("reload-tokenizer",))


def test_setters_that_keep_the_value_are_left_alone(tmp_path):
    folder = with_setters(lay_out("glm2", tmp_path / "keeping"), "self.kept = value")
    assert ID not in {defect.id for _, defect in open_defects(Folder(read_files(folder)))}
