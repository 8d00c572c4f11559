"""The defects that affect only some releases of transformers, each left in a model that is otherwise repaired.

No range is written here. What a release does is observed, and `ranges.json` holds what was observed on each.
tools/record_ranges.py writes that file.
"""

import codecs
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from . import journeys
from .models import edit, lay_out, repair
from .outcomes import WRONG

RECORD = Path(__file__).with_name("ranges.json")


@dataclass(frozen=True)
class Case:
    id: str
    model: str
    journey: Callable
    without: str = ""  # the repair that is left out
    unwired: str = ""  # or, where a repair covers several defects, the one helper that is not called
    change: Optional[Callable] = None  # made to the folder last
    fails_as: str = ""  # a pattern for the outcome, where `explain` cannot give the id
    or_else: str = ""  # a pattern for the outcome of another defect, which shares this one's line of code

    def __str__(self):
        return f"{self.id}:{self.model}:{self.journey.__name__}:{self.without or self.unwired or self.change.__name__}"

    def is_shown_by(self, outcome):
        return bool(re.match(self.fails_as or self.id, outcome))

    def lay_out(self, folder):
        repair(lay_out(self.model, folder), [self.without] if self.without else [])
        if self.unwired:
            remove_calls(folder, self.unwired)
        if self.change:
            self.change(folder)
        return folder


def recorded():
    """For each case, its outcome on each release that it was run on."""
    return json.loads(RECORD.read_bytes())


def remove_calls(folder, helper):
    [path] = folder.glob("modeling_*.py")
    code, count = re.subn(rf"(?m)^{helper}\(.*\n", "", path.read_text("utf-8"))
    assert count, f"{path.name} does not call {helper}"
    path.write_bytes(code.encode())


def add_bom(folder):
    path = folder / "modeling_chatglm.py"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())


def forget_import(folder):
    edit(folder / "modeling_baichuan.py", "import torch.utils.checkpoint\n", "")


def leave_preparing_to_library(folder):
    """As code of 2025 does."""
    path = folder / "modeling_okapi.py"
    edit(path, "def prepare_inputs_for_generation", "def unused")
    edit(path, "(OkapiPreTrainedModel):", "(OkapiPreTrainedModel, transformers.GenerationMixin):")
    edit(path, "import torch\n", "import torch\nimport transformers\n")
    edit(path, "return_dict=None,", "return_dict=None, cache_position=None, is_first_iteration=None,")
    edit(path, "earlier = 0 if past_key_values is None else past_key_values[0][0].shape[2]", "earlier = 0")
    edit(path, "presents = presents if use_cache else None", "presents = None")


def _keep_only(folder, member):
    """The code calls this one of the old methods of a cache."""
    path = folder / "modeling_okapi.py"
    remove_calls(folder, "use_old_cache")
    edit(path, "DynamicCache = OldCache\n", "")
    if member != "get_max_length":
        edit(path, "past_key_values.get_max_length() is None", "True")
    if member != "get_usable_length":
        edit(path, "get_usable_length(x.shape[1])", "get_seq_length()")
    if member != "from_legacy_cache":
        edit(path, "DynamicCache.from_legacy_cache(past_key_values)", "DynamicCache()")
        edit(path, "past_key_values.to_legacy_cache() if is_legacy else ", "")


def ask_max_length(folder):
    _keep_only(folder, "get_max_length")


def ask_usable_length(folder):
    _keep_only(folder, "get_usable_length")


def convert_tuples(folder):
    _keep_only(folder, "from_legacy_cache")


def call_without_cache_format(folder):
    edit(folder / "modeling_chatglm.py", "(outputs, standardize_cache_format=False)", "(outputs)")


def add_to_model(folder, statement):
    [path] = folder.glob("modeling_*.py")
    code = path.read_text("utf-8")
    [model] = re.findall(r"class (\w+For(?:CausalLM|ConditionalGeneration))", code)
    path.write_text(f"{code}\n{statement.format(model=model)}\n", "utf-8")


def supply_generate(folder):
    """One helper repairs several defects of `generate`. This takes away the one that hides the rest."""
    add_to_model(folder, "from transformers import GenerationMixin")
    add_to_model(folder, "if GenerationMixin not in {model}.__bases__: {model}.__bases__ += (GenerationMixin,)")


def trust_any_cache(folder):
    """As Baichuan2 does. The test model passes over an empty one."""
    supply_generate(folder)
    edit(folder / "modeling_baichuan.py", "if past_key_values else 0", "if past_key_values is not None else 0")


def keep_cache_under_old_name(folder):
    """The helper still does its other work, without which there is no beam search. `check` does not see it called."""
    edit(folder / "modeling_chatglm.py", "\nbridge_generation(", "\n(bridge_generation)(")
    edit(folder / "glm_doctor_modeling.py", 'CACHE_KEY = "cache" if', 'CACHE_KEY = "past_key_values" if')


NEEDS_NEWER = "remote-code-needs-newer-transformers"
ON_5 = "remote-code-transformers-5"
DRIFT = "tokenizer-output-drift"
EXTRACT, TUPLE = "extract-past-api-drift", "kv-cache-tuple-drift"
CACHE_OF_ONE_LAYER = "RuntimeError: The size of tensor a"  # the test model takes a layer's cache for the whole
CASES = [
    Case(
        "file-not-utf8", "glm2", journeys.load_weights, change=add_bom, fails_as=r"file-not-utf8|SyntaxError: .*U\+FEFF"
    ),
    Case("remote-code-not-saved", "glm2", journeys.save_alone, "save-code", fails_as=WRONG),
    Case(
        "tokenizer-init-order",
        "glm1",
        journeys.encode,
        "vocabulary-first",
        fails_as="AttributeError: .*tokens|tokenizer-init-order",
    ),
    Case("tokenizer-init-order", "glm2", journeys.encode, "vocabulary-first"),
    Case("tokenizer-init-order", "baichuan", journeys.encode, "vocabulary-first"),
    Case("tokenizer-pad-padding-side-kwarg", "glm2", journeys.encode, "accept-padding-side"),
    Case("special-token-read-as-text", "baichuan", journeys.end_a_text, "split-at-special-tokens", fails_as=WRONG),
    Case("added-token-reuses-id", "glm2", journeys.add_token, "list-every-id", fails_as=WRONG),
    Case("tokenizer-batch-encode-missing", "glm2", journeys.encode_chat, "tokenizer-on-transformers-5"),
    Case(DRIFT, "glm4", journeys.chat_template, "tokenizer-on-transformers-5", fails_as=WRONG),
    Case(DRIFT, "glm1", journeys.encode, "tokenizer-on-transformers-5", fails_as=WRONG),
    Case(DRIFT, "glm1", journeys.encode_a_marker, "keep-own-markers-private", fails_as=WRONG),
    Case(DRIFT, "baichuan", journeys.save_tokenizer, "save-tokenizer-whole", fails_as=WRONG),
    Case(
        NEEDS_NEWER,
        "glm4",
        journeys.chat_template,
        "tokenizer-on-old-transformers",
        fails_as="KeyError: '<.endoftext.>'|TypeError: list indices",
    ),
    Case(NEEDS_NEWER, "glm4", journeys.load_weights, unwired="choose_attention"),
    Case(NEEDS_NEWER, "okapi-flash", journeys.load_weights, "hide-flash-import", fails_as="remote-code-import-masked"),
    Case(DRIFT, "okapi-fast", journeys.encode_as_its_file, "keep-tokenizer-pipeline", fails_as=WRONG),
    Case(DRIFT, "okapi-llama", journeys.encode_as_its_file, "write-start-token", fails_as=WRONG),
    Case(ON_5, "okapi", journeys.compute_as_built, unwired="keep_computed_tables", fails_as=WRONG),
    Case(ON_5, "okapi", journeys.save_with_tied_head, "declare-tied-head", fails_as=WRONG),
    Case(ON_5, "okapi", journeys.compute_as_built, unwired="supply_methods"),
    Case(ON_5, "okapi", journeys.load_weights, "keep-config-attributes", fails_as="KeyError: 'factor'"),
    Case(
        ON_5,
        "okapi",
        journeys.generate_one_token,
        "bridge-generate",
        change=leave_preparing_to_library,
        or_else="TypeError: The current model class",
        fails_as="TypeError: .*'cache'",
    ),
    Case(
        "weights-reinitialised",
        "okapi",
        journeys.load_weights,
        "keep-loaded-weights",
        "keep_computed_tables",
        fails_as=WRONG,
    ),
    *(
        Case(
            "cache-method-removed",
            "okapi-cache",
            journeys.generate,
            change=change,
            fails_as="cache-method-removed|AssertionError",
            or_else="ModuleNotFoundError: .*cache_utils",
        )
        for change in (ask_max_length, ask_usable_length, convert_tuples)
    ),
    Case(
        NEEDS_NEWER,
        "glm4",
        journeys.lora_with_checkpointing,
        unwired="use_library_checkpointing",
        fails_as=f"AttributeError: .*'_set_gradient_checkpointing'|{NEEDS_NEWER}",
    ),
    Case("config-attribute-missing", "glm2", journeys.load_weights, "keep-config-attributes"),
    Case(ON_5, "glm1", journeys.load_weights, unwired="call_post_init"),
    Case(ON_5, "glm1", journeys.compute_as_built, unwired="keep_computed_tables", fails_as="meta-tensor-copy"),
    Case(ON_5, "baichuan", journeys.offer_generate_at_each_load, "bridge-generate"),
    Case(
        "tied-head-undeclared",
        "glm1",
        journeys.save_with_tied_head,
        "declare-tied-head",
        fails_as=f"{WRONG}|RuntimeError: .*shared tensors",
    ),
    Case("torch-dtype-is-string", "glm2", journeys.load_weights, "parse-torch-dtype"),
    Case("weights-reinitialised", "baichuan", journeys.load_weights, "keep-loaded-weights", fails_as=WRONG),
    Case(
        "adapter-lost-in-offloaded-layer",
        "glm2",
        journeys.load_adapter_onto_disk,
        "refuse-lost-adapter",
        fails_as=WRONG,
    ),
    Case(EXTRACT, "glm2", journeys.generate, "read-cache-directly", or_else=TUPLE),
    Case(EXTRACT, "glm4", journeys.generate, "read-cache-directly", or_else=CACHE_OF_ONE_LAYER),
    Case(TUPLE, "glm2", journeys.generate, "read-cache-directly", or_else=EXTRACT),
    Case(
        TUPLE, "glm2-early", journeys.generate, "read-cache-directly", change=call_without_cache_format, or_else=EXTRACT
    ),
    Case(TUPLE, "glm4", journeys.generate, "read-cache-directly", fails_as=CACHE_OF_ONE_LAYER, or_else=EXTRACT),
    Case(
        "dynamic-cache-into-legacy-code",
        "glm1",
        journeys.generate_with_cache,
        "bridge-generate",
        change=supply_generate,
        fails_as=f"{WRONG}|dynamic-cache-into-legacy-code|config-attribute-missing",
    ),
    Case(
        "dynamic-cache-into-legacy-code",
        "baichuan",
        journeys.generate_with_cache,
        "bridge-generate",
        change=trust_any_cache,
    ),
    Case("beam-cache-not-reordered", "glm4", journeys.beam_search, change=keep_cache_under_old_name, fails_as=WRONG),
    Case("stream-generate-private-api", "glm2", journeys.stream, "stream-through-generate"),
    Case("gradient-checkpointing-old-signature", "glm2", journeys.lora_with_checkpointing, "checkpointing-switch"),
    Case("no-gradient-path", "glm2", journeys.lora_with_checkpointing, "keep-gradient-path"),
    Case("checkpoint-not-imported", "baichuan", journeys.checkpoint_in_new_process, change=forget_import),
    Case(
        "accumulated-loss-not-averaged",
        "glm2",
        journeys.accumulate_gradients,
        "average-accumulated-loss",
        fails_as=WRONG,
    ),
    Case(
        "accumulated-loss-not-averaged",
        "baichuan",
        journeys.accumulate_gradients,
        "average-accumulated-loss",
        fails_as=WRONG,
    ),
    Case("prefix-uninitialised", "glm2", journeys.p_tuning, unwired="initialise_new_prefix", fails_as=WRONG),
    Case("base-model-unfrozen", "glm2", journeys.p_tuning, unwired="freeze_base_again", fails_as=WRONG),
    Case("classifier-head-uninitialised", "glm2", journeys.classify, unwired="initialise_if_new", fails_as=WRONG),
]
