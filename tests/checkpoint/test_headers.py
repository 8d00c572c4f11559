"""The header readers, against what torch and safetensors write, whole and damaged."""

import io
import json
import zipfile

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from glm_doctor_quant.checkpoint.adapter.keys import split_key
from glm_doctor_quant.checkpoint.reading import DamagedError, read_bytes, read_header, write_safetensors
from glm_doctor_quant.common.text import DoctorError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
FORMATS = ["safetensors", "zip", "legacy"]
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.uint8]


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    tensor = torch.arange(torch.Size(shape).numel()).to(draw(st.sampled_from(DTYPES))).reshape(shape)
    if shape:
        tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
        tensor = tensor[draw(st.integers(0, 1)) :: draw(st.integers(1, 2))]
    return tensor[..., None].expand(*tensor.shape, 2) if draw(st.booleans()) else tensor


states = st.dictionaries(st.text("ab.权 ", min_size=1), views(), min_size=1, max_size=4)


def plain(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def raw(tensor):
    return bytes(plain(tensor).reshape(-1).view(torch.uint8).tolist())


def saved(folder, state, kind):
    path = folder / ("w.safetensors" if kind == "safetensors" else "w.bin")
    if kind == "safetensors":
        safetensors.torch.save_file({name: plain(tensor) for name, tensor in state.items()}, path)
    else:
        torch.save(state, path, _use_new_zipfile_serialization=kind == "zip")
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("权重 files")


@pytest.mark.parametrize("kind", FORMATS)
@seeded
@given(state=states)
def test_what_was_saved_is_read_and_can_be_written_again(folder, kind, state):
    path = saved(folder, state, kind)
    found = {name: (info, read_bytes(path, info)) for name, info in read_header(path).items()}
    assert {name: (f"torch.{info.dtype}", info.shape, info.bytes, data) for name, (info, data) in found.items()} == {
        name: (str(tensor.dtype), tensor.shape, len(raw(tensor)), raw(tensor)) for name, tensor in state.items()
    }
    with (folder / "copy.safetensors").open("wb") as file:
        write_safetensors(file, found)
    copy = safetensors.torch.load_file(folder / "copy.safetensors")
    assert copy.keys() == state.keys()
    assert all(copy[name].shape == tensor.shape and raw(copy[name]) == raw(tensor) for name, tensor in state.items())


@pytest.mark.parametrize("kind", FORMATS)
@seeded
@given(state=states, data=st.data())
def test_a_file_cut_anywhere_is_damaged(folder, kind, state, data):
    path = saved(folder, state, kind)
    whole = path.read_bytes()
    path.write_bytes(whole[: data.draw(st.integers(0, len(whole) - 1))])
    with pytest.raises(DamagedError, match=r"cut off|where its header says"):
        read_header(path)


@pytest.mark.parametrize("kind", FORMATS)
@settings(seeded, max_examples=300)
@given(changes=st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 255)), min_size=1, max_size=3))
def test_changed_bytes_give_an_error_or_tensors_inside_the_file(folder, kind, changes):
    path = saved(folder, {"a": torch.ones(2, 3).t(), "b": torch.ones(4, dtype=torch.int8)}, kind)
    content = bytearray(path.read_bytes())
    for position, value in changes:
        content[position % len(content)] = value
    path.write_bytes(content)
    try:
        found = [(info, read_bytes(path, info)) for info in read_header(path).values()]
    except DoctorError:
        return
    assert all(len(data) == info.bytes for info, data in found)


@pytest.mark.parametrize(
    "entry",
    [{"shape": [3]}, {"shape": [-1, -2]}, {"shape": [2.0]}, {"shape": None}, {"data_offsets": [-8, 0]}, {"dtype": 4}],
)
def test_a_header_that_contradicts_itself_is_damaged(folder, entry):
    header = json.dumps({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], **entry}}).encode()
    (folder / "w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(DamagedError):
        read_header(folder / "w.safetensors")


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_under_the_other_formats_name_says_so(folder, kind):
    path = saved(folder, {"a": torch.ones(2)}, kind)
    renamed = path.replace(folder / ("x.bin" if kind == "safetensors" else "x.safetensors"))
    with pytest.raises(DamagedError, match=r"under a .* name"):
        read_header(renamed)


def test_parameters_and_tensors_with_attributes_are_found(folder):
    marked = torch.ones(3)
    marked.note = "x"
    path = saved(folder, {"a": torch.nn.Parameter(torch.ones(2)), "b": marked, "step": 3}, "zip")
    assert {name: info.shape for name, info in read_header(path).items()} == {"a": (2,), "b": (3,)}


def test_a_compressed_pickle_is_listed_but_not_misread(folder):
    path = saved(folder, {"a": torch.ones(200)}, "zip")
    original = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in original.namelist():
            archive.writestr(name, original.read(name))
    assert read_header(path)["a"].shape == (200,)
    with pytest.raises(DoctorError, match="compressed"):
        read_bytes(path, read_header(path)["a"])


@pytest.mark.parametrize(
    ("key", "meaning"),
    [
        ("h.0.q.lora_A.weight", ("h.0.q", "lora_A", None)),
        ("h.0.q.lora_B.default.weight", ("h.0.q", "lora_B", "default")),
        ("h.0.q.lora_B.bias", ("h.0.q", "lora_B.bias", None)),
        ("h.0.q.lora_magnitude_vector", ("h.0.q", "lora_magnitude_vector", None)),
        ("wte.lora_embedding_A.default", ("wte", "lora_embedding_A", "default")),
        ("wte.base_layer.weight", ("wte", "weight", None)),
        ("wte.token_adapter.trainable_tokens_delta", ("wte", "trainable_tokens_delta", None)),
        ("head.modules_to_save.default.dense.bias", ("head.dense", "bias", "default")),
        ("wte.modules_to_save.weight", ("wte", "weight", None)),
        ("h.0.kv_lora_A_proj.weight", ("h.0.kv_lora_A_proj", "weight", None)),
    ],
)
def test_adapter_keys(key, meaning):
    assert split_key("base_model.model." + key) == split_key(key) == meaning
