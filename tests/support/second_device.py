"""A stand-in for a card that is not NVIDIA's: `npu:0`. It computes on the CPU, and refuses mixed devices as a card does.

Installing it changes the process for good. `GLM_DOCTOR_TEST_DEVICE=npu` has the tests do so, and use it.
"""

import os
from contextlib import contextmanager
from functools import cache, wraps

import safetensors.torch
import torch
from torch.utils import _python_dispatch, backend_registration
from torch.utils._pytree import tree_flatten, tree_map

KIND = "npu"
CAN_INSTALL = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
aten = torch.ops.aten
COPIES = {aten.copy_.default, aten._to_copy.default}
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}


class Cards:
    """`torch.npu`, with the functions that Ascend's shares with `torch.cuda`."""

    def __init__(self):
        self.random_state = torch.Generator().get_state()

    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    mem_get_info = staticmethod(lambda: (16 << 30, 16 << 30))
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])

    def manual_seed_all(self, seed):
        self.random_state = torch.Generator().manual_seed(seed).get_state()

    def get_rng_state(self, device=None):
        return self.random_state

    def set_rng_state(self, state, device=None):
        self.random_state = state

    def get_rng_state_all(self):
        return [self.random_state]

    def set_rng_state_all(self, states):
        [self.random_state] = states

    @contextmanager
    def device(self, index):
        yield

    @contextmanager
    def drawing(self):
        """A card has a random generator of its own."""
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.random_state)
            yield
            self.random_state = torch.get_rng_state()


class OnCard(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=f"{KIND}:0", **layout)
        tensor.held = held
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return computed(function, args, kwargs or {})

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnCard(inner["held"])

    def __repr__(self):
        return f"OnCard({self.held})"

    def __format__(self, spec):
        return format(self.held, spec)

    def tolist(self):
        return self.held.tolist()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def data_ptr(self):
        return self.held.data_ptr()

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)

    def as_subclass(self, cls):
        return torch.Tensor._make_wrapper_subclass(
            without_values(cls), self.shape, dtype=self.dtype, device=self.device
        )

    def new_tensor(self, values, dtype=None, device=None):
        return torch.tensor(values, dtype=dtype or self.dtype, device=device or self.device)

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, values):
        torch.Tensor.data.__set__(self, values)
        self.held = values.held


@cache
def without_values(cls):
    """For a subclass that answers every call itself, as a weight on disk does."""
    return type(cls.__name__, (cls,), {"__torch_dispatch__": classmethod(lambda *_, **__: NotImplemented)})


def computed(function, args, kwargs):
    tensors = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, torch.Tensor)]
    on_card = [tensor for tensor in tensors if isinstance(tensor, OnCard)]
    device = kwargs.get("device")
    ends_on_card = bool(on_card) if device is None else device.type == KIND
    if not on_card and not ends_on_card:
        return function(*args, **kwargs)
    may_mix = function in COPIES or (function in INDEXING and isinstance(args[0], OnCard))
    if on_card and not may_mix and any(tensor.dim() and not isinstance(tensor, OnCard) for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {function}")
    held_args, held_kwargs = tree_map(lambda leaf: leaf.held if isinstance(leaf, OnCard) else leaf, (args, kwargs))
    if device is not None and ends_on_card:
        held_kwargs["device"] = torch.device("cpu")
    if torch.Tag.nondeterministic_seeded in function.tags:
        with torch.npu.drawing():
            result = function(*held_args, **held_kwargs)
    else:
        result = function(*held_args, **held_kwargs)
    given = {id(getattr(tensor, "held", tensor)): tensor for tensor in tensors} if function._schema.is_mutable else {}

    def wrapped(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if (changed := given.get(id(leaf))) is None:
            return OnCard(leaf) if ends_on_card else leaf
        if (changed.shape, changed.stride()) != (leaf.shape, leaf.stride()):
            return _python_dispatch.return_and_correct_aliasing(function, args, kwargs, OnCard(leaf))
        return changed

    return tree_map(wrapped, result)


class Factories(_python_dispatch.TorchDispatchMode):
    """Catches the calls that make a tensor on the card from none that is there."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return computed(function, args, kwargs or {})


def by_way_of_the_cpu(make):
    """These fill their tensor where no mode sees it."""

    @wraps(make)
    def made(values, *args, device=None, **kwargs):
        if device is not None and torch.device(device).type == KIND:
            return make(values, *args, **kwargs).to(device)
        return make(values, *args, device=device, **kwargs)

    return made


def install():
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # a mode holds for one thread
    torch.jit._state.disable()
    backend_registration._setup_privateuseone_for_python_backend(KIND, Cards())
    torch.tensor, torch.as_tensor = by_way_of_the_cpu(torch.tensor), by_way_of_the_cpu(torch.as_tensor)
    read = safetensors.torch.load_file
    safetensors.torch.load_file = lambda file, device="cpu": {name: it.to(device) for name, it in read(file).items()}
    torch.inference_mode = lambda mode=True: torch.no_grad()  # in which a subclass cannot make views
    torch.autograd.set_multithreading_enabled(False)
    Factories().__enter__()
