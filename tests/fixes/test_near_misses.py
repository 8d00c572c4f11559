"""Code that looks like a defect and is not one."""

import pytest

from glm_doctor_fixes.folder import Folder, read_files
from glm_doctor_fixes.plan import open_defects
from support.models import edit, lay_out, snapshot
from support.using import doctor, found


def ids(files):
    return {defect.id for _, defect in open_defects(Folder(files))}


# id, model, file, and a change that leaves the code close to the defect
HEALTHY = [
    (
        "tokenizer-init-order",
        "baichuan",
        "tokenization",
        "        super().__init__(",
        "        self.sp_model = None\n        super().__init__(",
    ),
    (
        "tokenizer-pad-padding-side-kwarg",
        "glm2",
        "tokenization",
        "return_attention_mask=None,",
        "return_attention_mask=None, padding_side=None,",
    ),
    (
        "tokenizer-setting-passed-twice",
        "glm2",
        "tokenization",
        'padding_side="left",',
        'padding_side="left", clean_up_tokenization_spaces=False,',
    ),
    ("added-token-reuses-id", "glm2", "tokenization", 'return ""', 'return f"<{index}>"'),
    ("tokenizer-batch-encode-missing", "glm2", "tokenization", "self.batch_encode_plus(", "self("),
    (
        "tokenizer-output-drift",
        "glm1",
        "tokenization",
        "num_image_tokens=5,",
        "num_image_tokens=None,",
        ' end_token="ox",',
        "",
        "end_token=end_token, ",
        "",
        "token_ids_0 += ",
        "token_ids_0 = token_ids_0 + ",
    ),
    ("tokenizer-cannot-save", "glm2-first", "tokenization", "# 词表", "\n        self.vocab_file = vocab_file"),
    (
        "config-attribute-missing",
        "glm2",
        "configuration",
        "        super().__init__(",
        "        self.use_cache = True\n        super().__init__(",
    ),
    ("weights-reinitialised", "baichuan", "modeling", "module.weight.data.normal_(", "nn.init.normal_(module.weight, "),
    (
        "tied-head-undeclared",
        "glm1",
        "modeling",
        "    def get_output_embeddings",
        "    _tied_weights_keys = []\n\n    def get_output_embeddings",
    ),
    (
        "extract-past-api-drift",
        "glm2",
        "modeling",
        "    def process_response",
        "    def _extract_past_from_model_output(self): ...\n\n    def process_response",
    ),
    (
        "generate-without-cache-wrong",
        "glm2",
        "modeling",
        "if not is_first_forward:",
        "if not is_first_forward and past_key_values:",
    ),
    ("dynamic-cache-into-legacy-code", "glm2", "modeling", "logger = ", "CACHE = Cache\nlogger = "),
    ("tokenizer-pair-fails", "glm4", "tokenization", "<eos>", "<|endoftext|>"),
    ("eval-on-model-output", "glm2", "modeling", "eval(content", "self.eval(content"),
    ("accumulated-loss-not-averaged", "baichuan", "modeling", "(logits, labels)", "(logits, labels, **kwargs)"),
    ("special-token-read-as-text", "baichuan", "tokenization", 'AddedToken("</s>", single_word=True)', '"</s>"'),
    (
        "adapter-lost-in-offloaded-layer",
        "glm2",
        "modeling",
        "    def _set_gradient_checkpointing",
        "    def load_adapter(self): ...\n\n    def _set_gradient_checkpointing",
    ),
    ("no-gradient-path", "glm2", "modeling", "use_reentrant=True", "use_reentrant=False"),
    (
        "checkpoint-not-imported",
        "baichuan",
        "modeling",
        "import torch\n",
        "import torch\nimport torch.utils.checkpoint\n",
    ),
    (
        "gradient-checkpointing-ignored",
        "glm4",
        "modeling",
        "        pass",
        "        self.transformer.gradient_checkpointing = True",
    ),
    (
        "gradient-checkpointing-old-signature",
        "glm2",
        "modeling",
        "module, value=False",
        "enable, gradient_checkpointing_func",
    ),
    ("half-float-mismatch", "glm1", "modeling", "LayerNorm(", "RMSNorm("),
    (
        "inputs-embeds-unsupported",
        "glm2",
        "modeling",
        "= input_ids.shape\n",
        "= (inputs_embeds if input_ids is None else input_ids).shape[:2]\n",
    ),
    ("base-model-unfrozen", "glm2", "modeling", "parameter.requires_grad = False", "pass"),
    (
        "baichuan-refuses-bnb-config",
        "baichuan",
        "modeling",
        'if hasattr(config, "quantization_config") and',
        "if isinstance(config.quantization_config, dict) and",
    ),
    ("quantize-weights-not-on-cuda", "glm2", "quantization", ".to(torch.cuda.current_device())", ""),
    ("cpm-kernels-not-loaded", "glm2", "quantization", "cpm_kernels.kernels.base", "my_kernels"),
    (
        "classifier-head-uninitialised",
        "glm2",
        "modeling",
        "module):\n        return\n",
        "module):\n        draw(module)\n",
    ),
    (
        "classifier-refuses-peft",
        "glm2",
        "modeling",
        "self,\n        input_ids,\n        attention_mask",
        "self, input_ids, output_attentions=None, attention_mask",
    ),
    ("classifier-head-not-trained", "glm2", "modeling", "classifier_head", "score"),
    ("attention-reads-stale-memory", "glm1", "modeling", "alpha=1.0", "alpha=0.5"),
    ("attention-reads-stale-memory", "glm1", "modeling", "beta=0.0", "beta=1.0"),
]


@pytest.mark.parametrize("case", HEALTHY, ids=lambda case: case[0])
def test_model_code(tmp_path, case):
    id, name, file, *changes = case
    folder = lay_out(name, tmp_path / "model")
    assert id in ids(read_files(folder))
    for old, new in zip(changes[::2], changes[1::2]):
        edit(next(folder.glob(f"{file}*.py")), old, new)
    assert not Folder(read_files(folder)).unreadable
    assert id not in ids(read_files(folder))


@pytest.mark.parametrize(
    "script",
    [
        "with torch.autocast('cuda'):\n    model.train()\n    loss = model(x)",
        "for x in data:\n    with autocast():\n        model(x).backward()\n        optimizer.step()",
        "with torch.autocast('cuda'):\n    for x in data:\n        model.generate(x)",
        "@autocast()\ndef one(x):\n    model(x).backward()\n    optimizer.step()\nfor x in data:\n    one(x)",
        "with torch.autocast('cuda', enabled=False):\n    trainer.train()",
        "with torch.autocast('cuda', cache_enabled=False):\n    trainer.train()",
        "with torch.autocast('cuda'):\n    trainer.evaluate()",
        "m = Auto.from_pretrained(p, device_map='auto')\nm.generate(x)",
        "m = Auto.from_pretrained(p, device_map={'': 0})\nPeft.from_pretrained(m, a).merge_and_unload()",
        "m = Auto.from_pretrained(p, device_map='auto', load_in_4bit=small)\nPeft.from_pretrained(m, a).merge_and_unload()",
        "judge = Auto.from_pretrained(j, device_map='auto')\nm = Auto.from_pretrained(p)\nPeft.from_pretrained(m, a).merge_and_unload()",
        "m = Auto.from_pretrained(p, load_in_4bit=False)\nm.to('meta')",
        "layer = bnb.nn.Linear4bit(8, 8)\nlayer.weight = layer.weight.to('meta')",
        "glm_doctor.preflight()\nbnb.nn.Linear4bit(8, 8).to('meta')",
    ],
)
def test_scripts(script):
    assert ids({"script.py": script.encode()}) == set()


def test_a_subclass_of_a_built_in_model_is_left_alone(tmp_path):
    (tmp_path / "config.json").write_text('{"auto_map": {"AutoModel": "modeling_own.Own"}}')
    (tmp_path / "modeling_own.py").write_text("from transformers import LlamaModel\nclass Own(LlamaModel): ...\n")
    before = snapshot(tmp_path)
    assert "left alone" in doctor("fix", tmp_path, "--apply").output
    assert (found(tmp_path)["model-code-unrecognised"], snapshot(tmp_path)) == ("warning", before)


def test_quantization_in_another_format_is_left_alone(tmp_path):
    folder = lay_out("glm2", tmp_path / "model")
    edit(folder / "quantization.py", "self.bias = bias", "self.bias, self.zero_points = bias, None")
    before = (folder / "quantization.py").read_bytes()
    doctor("fix", folder, "--apply")
    assert (found(folder), (folder / "quantization.py").read_bytes()) == (
        {"model-code-unrecognised": "warning"},
        before,
    )
