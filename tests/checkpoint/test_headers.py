"""The header readers, against what torch and safetensors write, whole and damaged."""

import collections
import io
import json
import zipfile

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from glm_doctor_quant.checkpoint.adapter.keys import split_key
from glm_doctor_quant.checkpoint.reading import ITEM_BYTES, DamagedError, read_bytes, read_header, write_safetensors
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


class OnAnotherDevice:
    """Pickled as torch pickles a tensor of XLA and other back ends that have no storage."""

    def __reduce__(self):
        return torch._utils._rebuild_device_tensor_from_cpu_tensor, (torch.ones(2, 3), torch.float32, "cpu", False)


class State(dict):
    pass


@pytest.mark.parametrize(
    "state",
    [
        collections.defaultdict(list, a=torch.ones(2, 3)),
        State(a=torch.ones(2, 3)),
        {"a": torch.ones(2, 3), "steps": collections.deque([1]), "seen": collections.Counter("ab"), "tags": {"x"}},
        {"a": OnAnotherDevice()},
    ],
    ids=["defaultdict", "subclass", "other values", "device"],
)
def test_tensors_are_found_in_whatever_torch_saves(folder, state):
    if isinstance(state["a"], OnAnotherDevice) and not hasattr(torch._utils, "_rebuild_device_tensor_from_cpu_tensor"):
        pytest.skip("this torch does not save tensors so")
    path = saved(folder, state, "zip")
    assert read_bytes(path, read_header(path)["a"]) == raw(torch.ones(2, 3))


@pytest.mark.parametrize("kind", ["zip", "safetensors"])
def test_every_dtype_that_can_be_saved_and_loaded(folder, kind):
    load = safetensors.torch.load_file if kind == "safetensors" else torch.load
    read = 0
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        if "qint" in str(dtype) or "quint" in str(dtype) or dtype == torch.bool:
            continue  # not every byte is a value of these
        try:
            tensor = torch.arange(64, dtype=torch.uint8).view(2, 32).view(dtype)
            load(path := saved(folder, {"a": tensor}, kind))
        except (KeyError, RuntimeError, TypeError, ValueError, AttributeError):
            continue
        info = read_header(path)["a"]
        assert (f"torch.{info.dtype}", info.shape) == (str(dtype), tuple(tensor.shape))
        assert read_bytes(path, info) == bytes(range(64)) and ITEM_BYTES[info.dtype] == tensor.element_size()
        read += 1
    assert read >= 10


def test_a_tensor_of_torchs_own_quantization(folder):
    path = saved(folder, {"a": torch.quantize_per_tensor(torch.ones(2, 3), 0.5, 0, torch.qint8)}, "zip")
    assert read_bytes(path, read_header(path)["a"]) == bytes([2] * 6)


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="this torch always writes them")
def test_a_pickle_without_checksums(folder):
    torch.serialization.set_crc32_options(False)
    try:
        path = saved(folder, {"a": torch.ones(2, 3)}, "zip")
    finally:
        torch.serialization.set_crc32_options(True)
    assert read_bytes(path, read_header(path)["a"]) == raw(torch.ones(2, 3))


def test_a_header_that_starts_with_a_space(folder):
    data = safetensors.torch.save({"a": torch.ones(2, 3)})
    path = folder / "spaced.safetensors"
    path.write_bytes((int.from_bytes(data[:8], "little") + 8).to_bytes(8, "little") + b" " * 8 + data[8:])
    assert read_bytes(path, read_header(path)["a"]) == raw(torch.ones(2, 3))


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
