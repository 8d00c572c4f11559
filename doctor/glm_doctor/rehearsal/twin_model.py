"""The twin in the child: its drawn weights, and what a user does with a model, in plain library calls."""

from __future__ import annotations

import gc
import json
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from glm_doctor_fixes.patches import working_device
from glm_doctor_quant.common.families import HEADS, LORA_TARGETS, auto_class, family_of
from glm_doctor_quant.common.text import DoctorError
from glm_doctor_quant.common.towers import tower_config

from .checks import HALF_TOLERANCE, TOLERANCE, NotTestableError, expect, expect_close

TEXTS = ["the quick brown fox jumps over the lazy dog", "my box"]
MOST_PARAMETERS = 60_000_000
STEPS = 6
NEW_TOKENS = 5
GREEDY = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}


class Twin:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self.folder = folder
        self.trust: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        self.settings = json.loads((folder / "config.json").read_text())
        self.device = working_device()
        self.tolerance = TOLERANCE

    @property
    def auto(self) -> Any:
        return getattr(transformers, auto_class(self.settings))

    @cached_property
    def tokenizer(self) -> Any:
        if not any(self.folder.glob("tokenizer*")) and not any(self.folder.glob("vocab*")):
            raise NotTestableError("the folder has no tokenizer", "目录中没有分词器")
        return self.load_tokenizer(self.folder)

    @cached_property
    def ids(self) -> Tensor:
        """A prompt and a few tokens after it. A broken tokenizer must hide no fault of the model's."""
        prompt = [*range(11, 19)]
        prompt += [self.settings[name] for name in family_of(self.settings).prompt.end_ids if name in self.settings]
        with suppress(Exception):
            prompt = list(self.tokenizer(TEXTS[0])["input_ids"])
        return torch.tensor([[*prompt, 21, 22, 23, 24]], device=self.device)

    def padded_texts(self) -> Any:
        if self.tokenizer.pad_token_id is None:
            return None
        self.tokenizer.padding_side = "left"
        return self.tokenizer(TEXTS, padding=True, return_tensors="pt")

    def load_tokenizer(self, folder: Path) -> Any:
        return transformers.AutoTokenizer.from_pretrained(str(folder), **self.trust)

    def config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(str(self.folder), **self.trust)

    def load_as_saved(self, folder: Path | None = None, **options: Any) -> Any:
        gc.collect()
        torch.manual_seed(0)
        return self.auto.from_pretrained(str(folder or self.folder), **self.trust, **options)

    def load(self, folder: Path | None = None, **options: Any) -> Any:
        return self.placed(self.load_as_saved(folder, **options))

    def placed(self, model: Any) -> Any:
        """In fp32, where small faults show. On a card, the model's own quantized layers take only 16 bits."""
        model = model.float().to(self.device).eval()
        own_layers = [] if self.device == "cpu" else [*filter(_has_own_kernels, model.modules())]
        for layer in own_layers:
            layer.half()
            layer.register_forward_pre_hook(
                lambda _, inputs: inputs[0].half() if inputs[0].is_floating_point() else None
            )
            layer.register_forward_hook(lambda _, __, output: output.float())
        self.tolerance = HALF_TOLERANCE if own_layers else TOLERANCE
        return model

    def expect_close(self, actual: Tensor, expected: Tensor, en: str, zh: str, id: str = "") -> None:
        expect_close(actual, expected, en, zh, id, self.tolerance)

    def logits(self, model: Any, ids: Tensor | None = None) -> Tensor:
        with torch.no_grad():
            return model.eval()(input_ids=self.ids if ids is None else ids).logits.float()

    def write_weights(self) -> dict[str, Tensor]:
        """Draw the twin's weights, and write them with none of the code that is on trial."""
        from safetensors.torch import save_file

        self._nest_text_settings()
        model = self.built()
        generator = torch.Generator().manual_seed(0)
        for name, weight in model.named_parameters():
            weight.data = _drawn(name, weight, self.settings.get("quantization_bit") or 8, generator).to(weight.dtype)
        is_tied = getattr(model.config, "tie_word_embeddings", True)  # transformers 5 dropped this default
        if is_tied and (head := model.get_output_embeddings()) is not None:
            head.weight.data = model.get_input_embeddings().weight.data  # as loading will, if building has not
        state = {name: tensor.clone().contiguous() for name, tensor in model.state_dict().items()}
        save_file(state, str(self.folder / "model.safetensors"), metadata={"format": "pt"})
        return state

    def with_lora(self, model: Any, targets: list[str] | None = None) -> Any:
        peft = import_peft()
        modules = [(name.rpartition(".")[2], module) for name, module in model.named_modules()]
        leaves = {name for name, module in modules if isinstance(module, nn.Linear)}
        known = {name for name, _ in modules} & {*LORA_TARGETS}
        targets = targets or sorted(known or leaves - {*HEADS})
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, lora_dropout=0.0, target_modules=targets)
        return peft.get_peft_model(model, config)

    def train(self, model: Any) -> list[float]:
        """The loss before and after a few steps, each without dropout. It must fall."""

        inputs = {"input_ids": self.ids, "labels": self.ids}
        if tower_config(self.settings):  # as a processor gives it. On transformers 4.57, GLM-4.1V needs it.
            inputs["attention_mask"] = torch.ones_like(self.ids)

        def loss() -> Tensor:
            return model(**inputs).loss

        def settled_loss() -> float:
            with torch.no_grad():
                model.eval()
                return float(loss())

        before, weights = settled_loss(), [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.Adam(weights, lr=2e-2)
        model.train()
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        after = settled_loss()
        losses = f"{before:.3f} -> {after:.3f}"
        expect(after < before, f"the loss does not fall: {losses}", f"loss 没有下降：{losses}")
        return [before, after]

    def _nest_text_settings(self) -> None:
        """Later releases ignore the sizes in a flat config such as GLM-4.1V's, and take the published model's."""
        text: Any = getattr(self.config(), "text_config", None)
        if hasattr(text, "hidden_size") and text.hidden_size != self.settings.get("hidden_size", text.hidden_size):
            flat = {name: value for name, value in self.settings.items() if name not in ("model_type", "vision_config")}
            (self.folder / "config.json").write_text(json.dumps({"text_config": flat, **self.settings}))

    def built(self, **options: Any) -> Any:
        sizes: dict[tuple[int, str], int] = {}

        def count(module: nn.Module, name: str, weight: Tensor) -> None:
            sizes[id(module), name] = weight.numel()
            if sum(sizes.values()) > MOST_PARAMETERS:  # before anything is written to its memory
                raise DoctorError(
                    f"cannot shrink this config: its twin would have over {MOST_PARAMETERS:,} parameters",
                    f"无法缩小该配置：副本的参数量会超过 {MOST_PARAMETERS:,}",
                )

        with nn.modules.module.register_module_parameter_registration_hook(count):
            return self.auto.from_config(self.config(), **self.trust, **options)


def generated(model: Any, **inputs: Any) -> tuple[Tensor, Tensor]:
    """The tokens, and the logits of each step as the model gave them."""
    steps: list[Tensor] = []
    with model.register_forward_hook(lambda _, __, output: steps.append(output.logits[:, -1].float().clone())):
        tokens = model.generate(**inputs, **GREEDY)
    return tokens, torch.stack(steps[:NEW_TOKENS], 1)


def import_peft() -> Any:
    if not find_spec("peft"):
        raise NotTestableError("peft is not installed", "未安装 peft")
    return import_module("peft")


def _has_own_kernels(layer: nn.Module) -> bool:
    """A quantized layer of the model's code. Ours, which can `dequantize`, take any dtype."""
    is_packed = getattr(getattr(layer, "weight", None), "dtype", None) in (torch.int8, torch.int32)
    return is_packed and type(layer).__module__.startswith("transformers_modules.") and not hasattr(layer, "dequantize")


def _drawn(name: str, weight: Tensor, bits: int, generator: torch.Generator) -> Tensor:
    """Values at which every part of the model matters to its output, and that 16 bits hold exactly."""
    if not weight.is_floating_point():
        return torch.randint(-128, 128, weight.shape, generator=generator)
    if name.endswith("weight_scale"):
        return torch.full(weight.shape, 2.0 ** -(bits + 1))
    values = torch.randn(weight.shape, generator=generator).mul_(16).round_().div_(16)
    if weight.dim() == 1:
        return values / 8 + (not name.endswith("bias"))
    return values / 8
