"""Models that take images. The right numbers are those of single rows, which the unrepaired code computes rightly."""

import json

import pytest
import torch
from safetensors.torch import load_file

from glm_doctor.probes.live.images import padded_batch, with_image
from glm_doctor_fixes.folder import Folder, read_files
from glm_doctor_fixes.plan import open_defects
from glm_doctor_quant.checkpoint.files.tensors import IN_A_TEXT_BLOCK
from glm_doctor_quant.common.towers import Tower, tower_of
from support.models import edit, edit_json, lay_out, repair
from support.using import (
    DEVICE,
    add_lora,
    assert_close,
    doctor,
    doctor_json,
    found,
    load,
    load_tokenizer,
    randomise_lora,
)

TEXTS = [[5, 6, 7, 8, 9, 10, 11, 12], [13, 14, 15, 16, 17]]
GREEDY = {"max_new_tokens": 4, "do_sample": False}
LOST, SHORT, TEXT_ONLY = "image-lost-in-padded-batch", "image-mask-too-short", "text-only-sample-fails"
P_TUNING = "vision-p-tuning-broken"
UNREPAIRED = ("keep-images-in-batches",)


def rows_of(model, has_image=(True, True), seed=0):
    rows = []
    for index, text in enumerate(TEXTS):
        ids = torch.tensor([text], device=DEVICE)
        plain = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        row = with_image(model, text, seed + index) if has_image[index] else plain
        labels = row["input_ids"].clone()
        labels[:, :-3] = -100
        rows.append({**row, "labels": labels})
    return rows


def batch_of(rows, side):
    batch = padded_batch(
        [{name: row[name] for name in ("input_ids", "attention_mask", "labels")} for row in rows], side
    )
    if images := [row["images"] for row in rows if "images" in row]:
        batch |= {name: value for name, value in rows[0].items() if name not in batch} | {"images": torch.cat(images)}
    return batch


def prompt_of(row):
    return {name: value for name, value in row.items() if name != "labels"}


def loss_by_hand(model, row):
    return torch.nn.functional.cross_entropy(model(**prompt_of(row)).logits[0, -4:-1], row["input_ids"][0, -3:])


def greedy_by_hand(model, row):
    ids, image = row["input_ids"], {name: value for name, value in row.items() if "image" in name}
    for _ in range(4):
        ids = torch.cat([ids, model(ids, **image).logits[:, -1:].argmax(-1)], 1)
    return ids[0, -4:].tolist()


def defects(folder):
    return {defect.id for _, defect in open_defects(Folder(read_files(folder)))} & {LOST, SHORT, TEXT_ONLY, P_TUNING}


@pytest.fixture(scope="module")
def repaired(model_folder):
    return load(model_folder("glm4v"))


@pytest.fixture(scope="module")
def published(model_folder):
    return load(model_folder("glm4v", without=UNREPAIRED))


@pytest.mark.parametrize("has_image", [(True, True), (False, False), (True, False), (False, True)])
def test_a_padded_batch_equals_its_rows(repaired, published, has_image):
    rows = rows_of(repaired, has_image)
    expected = sum(loss_by_hand(published.eval(), row) for row in rows) / 2
    for side in ("left", "right"):
        for is_training in (True, False):
            assert_close(repaired.train(is_training)(**batch_of(rows, side)).loss, expected, 1e-5)
    tokens = repaired.generate(**prompt_of(batch_of(rows, "left")), **GREEDY)
    assert tokens[:, -4:].tolist() == [greedy_by_hand(published, row) for row in rows]


def test_labels_before_the_image_stay_in_place(repaired, published):
    row = rows_of(repaired)[0]
    row["labels"] = row["input_ids"]
    assert_close(repaired(**row).loss, published(**row).loss, 1e-6)


def test_each_defect_is_real(published):
    one, other = (batch_of(rows_of(published, seed=seed), "right") for seed in (0, 2))
    assert published.train()(**one).loss == published(**other).loss
    with pytest.raises(RuntimeError, match="size"):
        published.eval()(**one)
    with pytest.raises(ValueError, match="127 is not in list"):
        published(**rows_of(published, (False, False))[0])


def test_lora_in_the_tower_gets_the_gradient_of_single_rows(model_folder, repaired):
    model, rows = add_lora(load(model_folder("glm4v"))).train(), rows_of(repaired)
    [weight] = (weight for name, weight in model.named_parameters() if "vision" in name and "lora_B" in name)
    [expected] = torch.autograd.grad(sum(model(**row).loss for row in rows) / 2, weight)
    assert expected.abs().max() > 1e-3
    assert_close(torch.autograd.grad(model(**batch_of(rows, "right")).loss, weight)[0], expected, 1e-4)


def test_a_row_of_text_may_come_with_none_or_zeros(repaired):
    batch = batch_of(rows_of(repaired, (True, False)), "right")
    expected, [image] = repaired(**batch).loss, batch["images"]
    for images in ([image, None], torch.stack([image, image * 0])):
        assert repaired(**batch | {"images": images}).loss == expected


def test_an_image_is_never_dropped_in_silence(repaired):
    with_markers, without = rows_of(repaired, (True, False))
    for row in (with_markers | {"images": None}, without | {"images": with_markers["images"]}):
        with pytest.raises(ValueError, match="image markers"):
            repaired(**row)


def test_p_tuning(model_folder):
    broken = load(model_folder("glm4v", without=("repair-vision-p-tuning",)), pre_seq_len=3)
    with pytest.raises(RuntimeError, match="is invalid for input"):
        broken(**rows_of(broken)[0])
    model = load(model_folder("glm4v"), pre_seq_len=3)
    rows = rows_of(model)
    assert_close(model.train()(**batch_of(rows, "right")).loss, sum(loss_by_hand(model, row) for row in rows) / 2, 1e-5)
    assert model.eval().generate(**prompt_of(rows[0]), **GREEDY)[0, -4:].tolist() == greedy_by_hand(model, rows[0])


@pytest.mark.parametrize("name", ["glm4v", "visualglm"])
def test_p_tuning_trains_only_the_prefix(model_folder, name):
    model = load(model_folder(name), pre_seq_len=3)
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert trained == ["transformer.prefix_encoder.embedding.weight"]


def test_an_image_at_a_fixed_column_moves_with_the_padding(model_folder):
    model, published = load(model_folder("visualglm")), load(model_folder("visualglm", without=UNREPAIRED))
    rows = rows_of(model)
    expected, batch = sum(loss_by_hand(published, row) for row in rows) / 2, batch_of(rows, "left")
    assert abs(published(**batch).loss - expected) > 1e-2
    assert_close(model(**batch).loss, expected, 1e-5)
    tokens = model.generate(**prompt_of(batch), **GREEDY)
    assert tokens[:, -4:].tolist() == [greedy_by_hand(published, row) for row in rows]
    counted = {name: value[1:] for name, value in batch.items() if name != "pre_image_length"}
    assert_close(model(**counted, pre_image_length=4).loss, loss_by_hand(published, rows[1]), 1e-5)
    square = (batch["attention_mask"] == 0)[:, None, None].expand(-1, 1, batch["input_ids"].shape[1], -1)
    assert_close(model(**batch | {"attention_mask": square}).loss, expected, 1e-5)
    assert model.generate(**prompt_of(batch) | {"attention_mask": square}, **GREEDY).equal(tokens)


def test_the_tokenizer_keeps_its_image_size(model_folder, tmp_path):
    for without, size in (((), 8), (("save-tokenizer-whole",), None)):
        load_tokenizer(model_folder("glm4v", without=without)).save_pretrained(str(tmp_path / str(size)))
        assert json.loads((tmp_path / str(size) / "tokenizer_config.json").read_bytes()).get("image_size") == size
    folder = lay_out("glm4v", tmp_path / "lost_size")
    assert "image-size-lost" not in found(folder)
    edit_json(folder / "tokenizer_config.json", image_size=...)
    assert found(folder)["image-size-lost"] == "error"
    assert load_tokenizer(repair(folder)).image_size == 8


def test_merge_and_quantize(model_folder, repaired, tmp_path):
    base, row = model_folder("glm4v"), prompt_of(rows_of(repaired)[0])
    adapted = randomise_lora(add_lora(load(base)))
    adapted.save_pretrained(str(tmp_path / "adapter"))
    load_tokenizer(model_folder("glm4v", without=("save-tokenizer-whole",))).save_pretrained(str(tmp_path / "adapter"))
    merged, packed = tmp_path / "glm4v_merged", tmp_path / "glm4v_int8"
    assert doctor("merge", base, tmp_path / "adapter", "--out", merged).exit_code == 0
    assert load_tokenizer(merged).image_size == 8
    assert_close(load(merged)(**row).logits, adapted(**row).logits)
    assert doctor("quantize", base, "--out", packed, "--bits", 8).exit_code == 0
    stored, rounded = load_file(packed / "model.safetensors"), load(base)
    names = [name for name, tensor in stored.items() if tensor.dtype == torch.int8]
    assert len(names) == 6 and not any("vision" in name for name in names)
    for name in names:
        rounded.get_parameter(name).data.copy_(stored[name] * stored[f"{name}_scale"][:, None])
    assert_close(load(packed)(**row).logits, rounded(**row).logits)


@pytest.mark.parametrize(("tower", "is_blind"), [(1.0, False), (0.0, True), (None, True)])
def test_verify_tells_whether_the_model_sees(tmp_path, tower, is_blind):
    folder, name = lay_out("glm4v", tmp_path / "model"), "transformer.vision.query_key_value.weight"
    (folder / "tokenizer.model").unlink()  # it knows no Chinese
    state = torch.load(folder / "pytorch_model.bin")
    weight = state.pop(name)
    torch.save(state if tower is None else state | {name: weight * tower}, folder / "pytorch_model.bin")
    report = doctor_json("verify", folder, "--trust-remote-code")
    assert ("image-ignored" in [finding["id"] for finding in report["findings"]]) == is_blind
    assert ("image-ignored" in report["passed"]) != is_blind


@pytest.mark.parametrize(
    ("name", "is_packed"),
    [
        ("model.layers.0.mlp.vision_mlp.up_proj", True),
        ("model.vision.transformer.layers.0.attention.dense", False),
        ("image_encoder.vit.transformer.layers.0.attention.dense", False),
    ],
)
def test_only_the_tower_stays_in_floats(name, is_packed):
    assert bool(IN_A_TEXT_BLOCK.match(name)) == is_packed


OVERWRITES = ("                inputs_embeds = self.embedding(input_ids)\n", "")
IN_ANY_MODE = ("if self.training:", "if images is not None and past_key_values is None:")
ASKS_FOR_LABELS = ("if labels is not None:", "if labels is not None and images is not None:")
ASKS_FOR_MASK = (
    "if attention_mask is not None:\n            rows",
    "if attention_mask is not None and images is not None:\n            rows",
)
PREFIX = [("self.pre_seq_len, self.pre_seq_len", "self.pre_seq_len"), ("[2, 1, 0, 3, 4]", "[2, 0, 3, 1, 4]")]


@pytest.mark.parametrize(
    ("edits", "left"),
    [
        ([], {LOST, SHORT, TEXT_ONLY, P_TUNING}),
        ([OVERWRITES, PREFIX[0]], {SHORT, TEXT_ONLY, P_TUNING}),
        ([OVERWRITES, IN_ANY_MODE, ASKS_FOR_LABELS, *PREFIX], {TEXT_ONLY}),
        ([OVERWRITES, IN_ANY_MODE, ASKS_FOR_LABELS, ASKS_FOR_MASK, *PREFIX], set()),
    ],
)
def test_a_revision_is_told_only_its_own_defects(tmp_path, edits, left):
    folder = lay_out("glm4v", tmp_path / "model")
    for old, new in edits:
        edit(folder / "modeling_chatglm.py", old, new)
    assert defects(folder) == left
    assert defects(repair(folder)) == set()
    assert ("mask_image_patches" in (folder / "modeling_chatglm.py").read_text("utf-8")) == bool(left)


def test_text_models_have_none_of_these(tmp_path):
    assert [defects(lay_out(name, tmp_path / name)) for name in ("glm1", "glm2", "glm4")] == [set()] * 3


def test_a_batch_size_that_only_some_branches_set(tmp_path):
    folder = lay_out("visualglm", tmp_path / "unmeasured")
    branches = """if input_ids is not None and inputs_embeds is not None:
            length = input_ids.shape[1]
        else:
            batch_size, length = input_ids.shape"""
    edit(folder / "modeling_chatglm.py", "batch_size, length = input_ids.shape", branches)
    model = load(repair(folder), pre_seq_len=3)
    rows = rows_of(model)
    assert_close(model(**batch_of(rows, "right")).loss, sum(loss_by_hand(model, row) for row in rows) / 2, 1e-5)


NO_SIZE = "TypeError: 'NoneType' object cannot be interpreted as an integer"
RESIZE = f'File "PIL/Image.py", line 2, in resize\n    return self._new(self.im.resize(size, resample, box))\n{NO_SIZE}'
BAD_SHAPE = "RuntimeError: shape '[1, 8, 8, 80, 2, 128]' is invalid for input of size 163840"


@pytest.mark.parametrize(
    ("id", "log", "near_miss"),
    [
        (TEXT_ONLY, "ValueError: 151339 is not in list", "ValueError: 15133 is not in list"),
        (
            "image-size-lost",
            f'File "tokenization_chatglm.py", line 208, in handle_single_conversation\n{RESIZE}',
            f'File "data.py", line 208, in read\n{RESIZE}',
        ),
        (
            P_TUNING,
            f'File "modeling_chatglm.py", line 9, in get_prompt\n    past_key_values.view(\n{BAD_SHAPE}',
            f'File "modeling_chatglm.py", line 9, in forward\n    past_key_values.view(\n{BAD_SHAPE}',
        ),
    ],
)
def test_in_a_log(id, log, near_miss):
    def explained(text):
        return [finding["id"] for finding in doctor_json("explain", "-", input=text)["findings"]]

    assert explained(log) == [id]
    assert id not in explained(near_miss)


def test_the_tokens_and_tower_of_each_kind_of_config():
    eva = {"patch_size": 14, "num_hidden_layers": 63, "hidden_size": 1792, "intermediate_size": 15360, "num_heads": 16}
    glm4v = {"model_type": "chatglm", "vision_config": eva | {"image_size": 1120}}
    assert tower_of(glm4v) == Tower(1600, 6400, 63, 1792, 15360, 16)
    cogvlm = {
        "auto_map": {"AutoConfig": "configuration_cogvlm.CogVLMConfig"},
        "vision_config": eva | {"image_size": 1344},
    }
    assert (tower_of(cogvlm).tokens, tower_of(cogvlm | {"num_multi_query_heads": 8}).tokens) == (9216, 2304)
    assert tower_of({"image_length": 32, "eva_config": {"image_size": [224, 224], "patch_size": 14}})[:2] == (32, 256)
    native = {"model_type": "glm4v", "vision_config": {"image_size": 336, "patch_size": 14, "spatial_merge_size": 2}}
    assert (tower_of(native, side=448).tokens, tower_of({"model_type": "glm4"})) == (256, None)
