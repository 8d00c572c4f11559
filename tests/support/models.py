"""Lay out the test models as folders, with weights and a vocabulary."""

import io
import json
import os
import shutil
import zlib
from functools import cache
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import torch

from glm_doctor_fixes.apply.journal import apply_plan
from glm_doctor_fixes.folder import read_files
from glm_doctor_fixes.plan import plan_repairs
from glm_doctor_fixes.registry import REPAIRS

SOURCES = Path(__file__).parents[1] / "models"
NAMES = ("glm1", "glm2", "glm2-int4", "glm2-int8", "glm4", "baichuan")
REAL = {
    f"real-{path.name}": path
    for root in filter(None, [os.environ.get("GLM_DOCTOR_TEST_MODELS")])
    for path in sorted(Path(root).iterdir())
}
WITH_IMAGES = ("glm4v", "visualglm")
SIZE, VOCABULARY = 32, 128

# GLM-4 and ChatGLM2's first revision, as changes to `glm2`: file, old text, new text.
REVISIONS = {
    "glm4": [
        ("modeling", "import logging", "import is_torch_npu_available, logging"),
        (
            "modeling",
            "        size, dtype =",
            '        assert config._attn_implementation in ("eager", "sdpa")\n        size, dtype =',
        ),
        ("modeling", ".transpose(0, 1)  # tokens first", ""),
        ("modeling", "else inputs_embeds).transpose(0, 1)", "else inputs_embeds)"),
        (
            "modeling",
            "_set_gradient_checkpointing(self, module, value=False):",
            "gradient_checkpointing_enable(self, kwargs=None):",
        ),
        (
            "modeling",
            "        if isinstance(module, ChatGLMModel):\n            module.gradient_checkpointing = value",
            "        pass",
        ),
        ("modeling", 'model_kwargs["past_key_values"] = self._ex', '_, model_kwargs["past_key_values"] = self._ex'),
        ("modeling", "outputs, standardize_cache_format=False)", "outputs)"),
        (
            "modeling",
            "        if config.quantization_bit:\n            self.quantize(config.quantization_bit, empty_init=True)\n",
            "",
        ),
        (
            "modeling",
            "def quantize(self, bits, empty_init=False, device=None):\n        from .quantization import quantize",
            "def unused(self):",
        ),
    ],
    "glm2-first": [
        ("configuration", '    model_type = "chatglm"\n', ""),
        ("configuration", "self.vocab_size = ", ""),
        ("tokenization", "        self.vocab_file = vocab_file\n", ""),
    ],
    "glm2-early": [
        ("tokenization", " or index >= len(self.sp_model)", ""),
        ("modeling", 'name, _, content = output.partition("\\n")', 'name, content = output.split("\\n", maxsplit=1)'),
        (
            "modeling",
            "            if attention_mask is not None:\n                attention_mask = nn.functional.pad(attention_mask, (self.pre_seq_len, 0), value=1)\n",
            "",
        ),
    ],
    "okapi-cache": [  # as code of 2024 has it
        (
            "modeling",
            "from transformers.mod",
            "from transformers.cache_utils import Cache, DynamicCache\nfrom transformers.mod",
        ),
        (
            "modeling",
            "        earlier = 0 if past_key_values is None else past_key_values[0][0].shape[2]\n",
            "        is_legacy = not isinstance(past_key_values, Cache)\n"
            "        if is_legacy:\n"
            "            past_key_values = DynamicCache.from_legacy_cache(past_key_values)\n"
            "        earlier = past_key_values.get_usable_length(x.shape[1])\n",
        ),
        (
            "modeling",
            "presents += (present,)",
            "past_key_values.update(*(part[:, :, earlier:] for part in present), index)",
        ),
        (
            "modeling",
            "presents = presents if use_cache else None",
            "kept = past_key_values.to_legacy_cache() if is_legacy else past_key_values\n        presents = kept if use_cache else None",
        ),
        (
            "modeling",
            "        new = slice(None) if past_key_values is None else slice(-1, None)\n",
            "        new = slice(None) if past_key_values is None else slice(-1, None)\n"
            "        assert not isinstance(past_key_values, Cache) or past_key_values.get_max_length() is None\n",
        ),
    ],
    "okapi-base": [  # whose base class prepares for generation, and has a switch for checkpointing that it lacks
        (
            "modeling",
            "    def prepare_inputs_for_generation(",
            "    def step_inputs(",
        ),
        (
            "modeling",
            '    _no_split_modules = ["Block"]\n',
            '    _no_split_modules = ["Block"]\n    supports_gradient_checkpointing = True\n\n'
            "    def _set_gradient_checkpointing(self, module, value=False):\n"
            "        if isinstance(module, Block):\n            module.gradient_checkpointing = value\n\n"
            "    def prepare_inputs_for_generation(self, input_ids, past_key_values=None, attention_mask=None, **kwargs):\n"
            "        return self.step_inputs(input_ids, past_key_values, attention_mask, **kwargs)\n",
        ),
    ],
    "okapi-flash": [
        (
            "modeling",
            "\n\nclass Turns",
            "\n\ndef is_flash_attn_2_available():\n    return False\n\n\n"
            "if is_flash_attn_2_available():\n    from flash_attn import flash_attn_func\n\n\nclass Turns",
        ),
        (
            "modeling",
            "        blocked, presents = causal_mask(x.shape[1], earlier, attention_mask, x.device), ()\n",
            "        blocked = causal_mask(x.shape[1], earlier, attention_mask, x.device)\n        presents = () if use_cache else None\n",
        ),
        (
            "modeling",
            "            presents += (present,)\n",
            "            if self.training:\n                use_cache = False\n            if use_cache:\n                presents += (present,)\n",
        ),
        (
            "modeling",
            "        presents = presents if use_cache else None\n",
            "        if presents is not None:\n            assert presents[0]\n",
        ),
    ],
    "baichuan-once": [  # whose head normalises its weight as Baichuan2's does
        (
            "modeling",
            "        return x @ nn.functional.normalize(self.weight).T\n",
            "        if self.training:\n"
            "            self.first_flag = True\n"
            "            return x @ nn.functional.normalize(self.weight).T\n"
            "        if self.first_flag:\n"
            "            self.first_flag, self.weight.data = False, nn.functional.normalize(self.weight)\n"
            "        return x @ self.weight.T\n",
        ),
        ("modeling", "torch.zeros(rows, size))\n", "torch.zeros(rows, size))\n        self.first_flag = True\n"),
    ],
    "glm2-non-reentrant": [("modeling", "use_reentrant=True", "use_reentrant=False")],  # as GLM-4's code is
    "glm2-asserting": [
        (
            "quantization",
            "weight = weight.to(torch.cuda.current_device())",
            'assert weight.is_cuda, "The weights that need to be quantified should be on the CUDA device"',
        )
    ],
}
SPECIAL = ["<|endoftext|>", "<|user|>", "<|assistant|>"]
FLAGS = {"lstrip": False, "rstrip": False, "normalized": False, "single_word": False, "special": True}
TOKENIZER_SETTINGS = {
    "glm1": {"num_image_tokens": 0, "pad_token": "<pad>", "padding_side": "left"},
    "glm2": {},
    "glm4": {
        "added_tokens_decoder": {str(123 + index): {"content": token, **FLAGS} for index, token in enumerate(SPECIAL)},
        "additional_special_tokens": SPECIAL,
        "pad_token": SPECIAL[0],
        "eos_token": SPECIAL[0],
        "padding_side": "left",
        "chat_template": "{% for m in messages %}<|user|>\n{{ m['content'] }}{% endfor %}<|assistant|>",
    },
    "baichuan": {"add_bos_token": False, "pad_token": "<unk>", "unk_token": "<unk>", "padding_side": "left"},
}


def lay_out(name, folder):
    if name in REAL:
        return Path(shutil.copytree(REAL[name], folder))
    if name.startswith("okapi"):
        return _okapi(name, folder)
    if name in WITH_IMAGES:
        return _with_images(name, lay_out("glm4", folder))
    family, _, variant = name.partition("-")
    for part in ["common", *(["glm2"] if family == "glm4" else []), family]:
        shutil.copytree(SOURCES / part, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    if family == "glm1":
        shutil.copy(SOURCES / "glm2/quantization.py", folder)
    if family == "glm4":
        (folder / "quantization.py").unlink()
    for kind, old, new in REVISIONS.get(name, ()):
        edit(next(folder.glob(f"{kind}*.py")), old, new)
    bits = int(variant[3:]) if variant.startswith("int") else 0
    _write_settings(folder, family, bits)
    (folder / "tokenizer.model").write_bytes(_sentencepiece_model())
    torch.save(weights(family, bits), folder / "pytorch_model.bin")
    return folder


def _okapi(name, folder):
    """A model of no known family, with `zebra`'s tokenizer. Its checkpoint leaves out the tied head."""
    for part in ("common", "okapi"):
        shutil.copytree(SOURCES / part, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(SOURCES / "zebra/tokenization_zebra.py", folder)
    for kind, old, new in REVISIONS.get(name, ()):
        edit(folder / f"{kind}_okapi.py", old, new)
    auto_map = {
        "AutoConfig": "configuration_okapi.OkapiConfig",
        "AutoModelForCausalLM": "modeling_okapi.OkapiForCausalLM",
    }
    edit_json(folder / "config.json", model_type="okapi", auto_map=auto_map, torch_dtype="float32", rope_scaling=None)
    auto_map = {"AutoTokenizer": ["tokenization_zebra.ZebraTokenizer", None]}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="ZebraTokenizer", auto_map=auto_map, pad_token="<unk>")
    (folder / "tokenizer.model").write_bytes(_sentencepiece_model())
    edit_json(folder / "generation_config.json", top_p=0.8)
    if name in ("okapi-fast", "okapi-llama", "okapi-neox"):
        _with_fast_tokenizer(name, folder)
    block = {"norm": (SIZE,), "query_key_value": (3 * SIZE, SIZE), "c_proj": (SIZE, SIZE)}
    shapes = {"wte": (VOCABULARY, SIZE)} | {f"h.{index}.{part}": block[part] for index in range(2) for part in block}
    state = {f"{part}.weight": _draw(part, *shape) * (1 if part == "wte" else 3) for part, shape in shapes.items()}
    torch.save(state, folder / "pytorch_model.bin")
    return folder


def _with_fast_tokenizer(name, folder):
    """A class of the model's own, or the built-in Llama's, whose tokenizer.json adds no start token."""
    pieces = ["<unk>", "<s>", "</s>", *"▁abcdefghijklmnopqrstuvwxyz"]
    whole = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [], unk_token="<unk>")
    )
    whole.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    whole.add_special_tokens(pieces[:3])
    whole.save(str(folder / "tokenizer.json"))
    for file in ("tokenization_zebra.py", "tokenizer.model"):
        (folder / file).unlink()
    settings = {"tokenizer_class": "LlamaTokenizer", "auto_map": ..., "add_bos_token": True, "bos_token": "<s>"}
    if name == "okapi-neox":  # which names no pad token
        whole.normalizer, whole.pre_tokenizer = tokenizers.normalizers.NFC(), tokenizers.pre_tokenizers.ByteLevel(False)
        whole.save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": "GPTNeoXTokenizer", "auto_map": ..., "pad_token": ...}
    if name == "okapi-fast":
        (folder / "tokenization_okapi_fast.txt").rename(folder / "tokenization_okapi_fast.py")
        auto_map = {"AutoTokenizer": [None, "tokenization_okapi_fast.OkapiTokenizerFast"]}
        settings = {"tokenizer_class": "OkapiTokenizerFast", "auto_map": auto_map}
    edit_json(folder / "tokenizer_config.json", **settings)


def _with_images(name, folder):
    """`glm4`, with a tower that makes four tokens of an image of 8 by 8 pixels."""
    tower, modeling = {"image_size": 8, "patch_size": 2}, folder / "modeling_chatglm.py"
    if name == "glm4v":
        shutil.copytree(SOURCES / name, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
        edit_json(folder / "config.json", vision_config=tower, boi_token_id=126, eoi_token_id=127)
        edit_json(folder / "tokenizer_config.json", image_size=8)
        start = "vocab_file, **kwargs):\n"
        edit(
            folder / "tokenization_chatglm.py",
            start,
            "vocab_file, image_size=None, **kwargs):\n        self.image_size = image_size\n",
        )
    else:
        modeling.write_bytes(modeling.read_bytes() + (SOURCES / name / "with_image.txt").read_bytes())
        edit(modeling, '"attention_mask": attention_mask,\n', '"attention_mask": attention_mask, **kwargs\n')
        edit(folder / "config.json", "ForConditionalGeneration", "ForConditionalGenerationWithImage")
        edit_json(folder / "config.json", eva_config=tower, image_length=4)
    layer = "transformer.vision.query_key_value" if name == "glm4v" else "image_encoder.2"
    torch.save(weights("glm4") | {f"{layer}.weight": _draw(layer, SIZE, 48)}, folder / "pytorch_model.bin")
    return folder


def repair(folder, without=()):
    assert set(without) <= {repair.name for repair in REPAIRS}
    apply_plan(folder, plan_repairs(read_files(folder), [repair for repair in REPAIRS if repair.name not in without]))
    return folder


def edit(path, old, new):
    text = path.read_bytes().decode()
    assert old in text, f"{path.name} lacks {old!r}"
    path.write_bytes(text.replace(old, new).encode())


def edit_json(path, **changes):
    """Set keys in a JSON file, which is made if it is absent. `...` removes a key."""
    settings = {**(json.loads(path.read_bytes()) if path.exists() else {}), **changes}
    path.write_text(json.dumps({key: value for key, value in settings.items() if value is not ...}, indent=2))


def snapshot(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def weights(family, bits=0):
    blocks = (
        ("W_pack", "gate_proj", "down_proj")
        if family == "baichuan"
        else ("query_key_value", "dense_h_to_4h", "dense_4h_to_h")
    )
    tables = {
        "glm1": ["transformer.word_embeddings", "lm_head"],
        "baichuan": ["embed_tokens", "lm_head"],
    }.get(family, ["transformer.embedding.word_embeddings", "transformer.output_layer"])
    body = "" if family == "baichuan" else "transformer."
    state = {f"{name}.weight": _draw("tied" if family == "glm1" else name, VOCABULARY, SIZE) for name in tables}
    norms = [f"{body}layers.{index}.input_layernorm" for index in range(2)]
    for norm in norms + ["transformer.final_layernorm"] * (family == "glm1"):
        state[f"{norm}.weight"] = _draw(norm, SIZE).sign() + _draw(norm, SIZE)
        state.update({f"{norm}.bias": _draw(f"{norm}.bias", SIZE)} if family == "glm1" else {})
    for index in range(2):
        for block, shape in zip(blocks, [(3 * SIZE, SIZE), (2 * SIZE, SIZE), (SIZE, 2 * SIZE)]):
            name = f"{body}layers.{index}.{block}"
            state[f"{name}.weight"] = _draw(name, *shape)
            state.update({f"{name}.bias": _draw(name, shape[0])} if block == "query_key_value" else {})
            if bits:
                state[f"{name}.weight"], state[f"{name}.weight_scale"] = pack_by_the_book(state[f"{name}.weight"], bits)
    return state


def pack_by_the_book(weight, bits):
    """The format, number by number, with none of the product's code."""

    def rounded(value):
        return torch.tensor(value, dtype=torch.float32).to(weight.dtype).item()

    limit, rows, scales = 2 ** (bits - 1), [], []
    for row in weight.tolist():
        scales.append(rounded(max(map(abs, row)) / (limit - 1)))
        codes = [min(max(round(rounded(value / scales[-1])), -limit), limit - 1) if scales[-1] else 0 for value in row]
        rows.append(codes if bits == 8 else [high * 16 + low % 16 for high, low in zip(codes[::2], codes[1::2])])
    return torch.tensor(rows, dtype=torch.int8), torch.tensor(scales, dtype=weight.dtype)


def unpack_by_the_book(packed, scales, bits):
    rows = [
        row if bits == 8 else [code for byte in row for code in (byte // 16, (byte + 8) % 16 - 8)]
        for row in packed.tolist()
    ]
    columns = packed.shape[1] * 8 // bits
    return torch.tensor(rows, dtype=torch.float64).view(-1, columns) * scale_of_each(scales, columns).double()


def scale_of_each(scales, columns):
    scales = scales[:, None] if scales.dim() == 1 else scales
    return scales.repeat_interleave(columns // scales.shape[1], dim=1)


def reference_logits(state, ids, bits=0):
    """`glm2` for one sequence, from its weights alone, in fp64."""
    state = {
        name.removeprefix("transformer."): unpack_by_the_book(value, state[f"{name}_scale"], bits)
        if value.dtype == torch.int8
        else value.double()
        for name, value in state.items()
    }
    x = state["embedding.word_embeddings.weight"][ids]
    turn = torch.exp(1j * torch.arange(len(ids))[:, None, None] * 100 ** -(torch.arange(8).double() / 8))
    for layer in ("layers.0", "layers.1"):
        normed = state[f"{layer}.input_layernorm.weight"] * x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()
        mixed = normed @ state[f"{layer}.query_key_value.weight"].T + state[f"{layer}.query_key_value.bias"]
        query, key, value = mixed.view(len(ids), 3, 2, 16).unbind(1)
        query, key = (torch.complex(part[..., :8], part[..., 8:]) * turn for part in (query, key))
        scores = torch.einsum("qhd,khd->hqk", query, key.conj()).real / 2 + torch.full(
            (len(ids), len(ids)), -torch.inf
        ).triu(1)
        attended = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value).flatten(1)
        x = x + (attended @ state[f"{layer}.dense_h_to_4h.weight"].T).relu() @ state[f"{layer}.dense_4h_to_h.weight"].T
    return (x @ state["output_layer.weight"].T).float()


def _draw(name, *shape):
    return 0.25 * torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def _write_settings(folder, family, bits):
    kind, prefix, model = (
        ("baichuan", "Baichuan", "ForCausalLM")
        if family == "baichuan"
        else ("chatglm", "ChatGLM", "ForConditionalGeneration")
    )
    auto_map = {
        "AutoConfig": f"configuration_{kind}.{prefix}Config",
        "AutoModelForCausalLM": f"modeling_{kind}.{prefix}{model}",
    }
    config = {"model_type": kind, "auto_map": auto_map, "torch_dtype": "float32", "pad_token_id": 0}
    config |= {} if family == "glm1" else {"tie_word_embeddings": False}
    config |= {"quantization_bit": bits} if bits else {}
    tokenizer = f"{prefix}{'4' * (family == 'glm4')}Tokenizer"
    settings = {"tokenizer_class": tokenizer, "auto_map": {"AutoTokenizer": [f"tokenization_{kind}.{tokenizer}", None]}}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | TOKENIZER_SETTINGS[family], indent=2))


@cache
def _sentencepiece_model():
    model, text = (
        io.BytesIO(),
        ["the quick brown fox jumps over the lazy dog", "pack my box with five dozen liquor jugs"],
    )
    with pytest.MonkeyPatch.context() as patch:
        # On Windows the trainer cannot read its own tables by a path with Chinese in it.
        if (tables := Path(sentencepiece.__file__).with_name("package_data")).exists():
            patch.chdir(tables)
            sentencepiece.SetDataDir(".")
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(text), model_writer=model, vocab_size=60, model_type="bpe", minloglevel=2
        )
    return model.getvalue()
