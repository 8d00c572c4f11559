"""The stages. Each loads afresh, checks its result against another way to compute it, and says what it compared."""

from __future__ import annotations

import inspect
import sys
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import nn

from glm_doctor_quant.common.families import PREFIX_ENCODER
from glm_doctor_quant.common.text import Text
from glm_doctor_quant.common.towers import tower_config

from .checks import TOLERANCE, NotTestableError, difference, expect, expect_close
from .twin_model import NEW_TOKENS, TEXTS, Twin, generated, import_peft

FELL = Text("the loss fell from {before:.2f} to {after:.2f}", "loss 从 {before:.2f} 降到 {after:.2f}")


def load(twin: Twin) -> Text:
    saved = twin.write_weights()
    model = twin.load_as_saved()
    loaded = model.state_dict()
    for name, tensor in saved.items():
        is_same = name in loaded and not loaded[name].is_meta and difference(loaded[name], tensor) < 1e-2
        expect(is_same, f"{name} differs from the saved tensor", f"{name} 与保存的张量不一致", "weights-reinitialised")
    _expect_buffers_as_built(twin, model)
    model = twin.placed(model)
    logits = twin.logits(model)
    expect(logits.isfinite().all(), "the logits are not finite", "logits 不是有限值", "non-finite-loss-or-logits")
    twin.expect_close(
        twin.logits(model, twin.ids[:, :-2]),
        logits[:, :-2],
        "later tokens change earlier logits",
        "后面的词元影响了前面的 logits",
    )
    twin.expect_close(
        twin.logits(twin.load()), logits, "a second load gives other logits", "再次加载得到的 logits 不同"
    )
    return Text(
        "{count} tensors equal the saved ones, on {device}", "{count} 个张量与保存的一致，设备为 {device}"
    ).format(count=len(saved), device=twin.device)


def generate(twin: Twin) -> Text:
    model = twin.load()
    prompt, batch = {"input_ids": twin.ids}, None
    with suppress(Exception):  # which the first stage has reported
        prompt, batch = twin.tokenizer(TEXTS[1:], return_tensors="pt").to(twin.device), twin.padded_texts()
    prompt = _for_generate(model, prompt)
    tokens, cached = generated(model, **prompt)
    whole = twin.logits(model, tokens[:, :-1])[:, -NEW_TOKENS:]
    twin.expect_close(
        cached, whole, "cached generation differs from a plain forward pass", "带缓存的生成与直接前向计算不一致"
    )
    uncached = generated(model, **prompt, use_cache=False)[1]
    twin.expect_close(
        uncached,
        whole,
        "generation without a cache differs from a plain forward pass",
        "不带缓存的生成与直接前向计算不一致",
        "generate-without-cache-wrong",
    )
    if batch is not None:
        together = generated(model, **_for_generate(model, batch.to(twin.device)))[1][1:]
        twin.expect_close(
            together, cached, "a padded prompt generates otherwise than alone", "填充后的提示与单独生成的结果不同"
        )
    try:
        beams = [generated(model, **prompt, num_beams=3, use_cache=use)[1] for use in (True, False)]
    except (AttributeError, NotImplementedError, ValueError) as error:
        # Code with a cache of its own kind, and no method to reorder it, never had beam search.
        has_reorder = "def _reorder_cache" in inspect.getsource(sys.modules[type(model).__module__])
        if has_reorder or "reorder" not in str(error):
            raise
        return Text("cached and uncached agree; the code has no beam search", "有无缓存时结果一致；该代码不支持束搜索")
    twin.expect_close(
        beams[0],
        beams[1],
        "beam search differs with and without a cache",
        "束搜索在有无缓存时结果不同",
        "beam-cache-not-reordered",
    )
    return Text("cached and uncached agree, greedy and with beams", "贪心和束搜索在有无缓存时结果一致")


def lora(twin: Twin) -> Text:
    model = twin.load()
    expected = nn.functional.cross_entropy(twin.logits(model)[0, :-1], twin.ids[0, 1:])
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable()
        model.enable_input_require_grads()
    before, after = twin.train(twin.with_lora(model))
    # ChatGLM rounds its loss to the activations' dtype, and Baichuan2 can add a small penalty.
    expect(
        abs(before - expected) < 0.02 * expected,
        f"the loss is {before:.3f}, and the next tokens' cross-entropy {expected:.3f}",
        f"loss 为 {before:.3f}，而下一词元的交叉熵为 {expected:.3f}",
    )
    return FELL.format(before=before, after=after)


def p_tuning(twin: Twin) -> Text:
    config = twin.config()
    if hasattr(config, "pre_seq_len"):
        config.pre_seq_len, config.prefix_projection = 4, False
        model = twin.load(config=config)
        trainable = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
        is_frozen = all(PREFIX_ENCODER in name for name in trainable)
        expect(
            is_frozen,
            "the base model is trainable beside the prefix",
            "基座模型与前缀一起处于可训练状态",
            "base-model-unfrozen",
        )
        is_drawn = all(0.5 < weight.std() < 2 for weight in trainable.values())
        expect(is_drawn, "the new prefix is not initialised", "新的前缀没有被初始化", "prefix-uninitialised")
    elif tower_config(twin.settings):
        raise NotTestableError(
            "peft's virtual tokens replace the ids that show where an image goes",
            "peft 的虚拟 token 会取代用来定位图像的 id",
        )
    else:
        peft = import_peft()
        settings = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=4, encoder_hidden_size=16)
        model = twin.load()
        _require_embeddings_as_input(twin, model)
        model = peft.get_peft_model(model, settings).to(twin.device)
    before, after = twin.train(model)
    return FELL.format(before=before, after=after)


def merge(twin: Twin) -> Text:
    model = twin.load()
    base = twin.logits(model)
    adapted = twin.with_lora(model)
    folder = twin.folder.with_name("adapter")
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.2)
    expected = twin.logits(adapted)
    expect(difference(expected, base) > TOLERANCE, "an adapter has no effect", "适配器不起作用")
    adapted.save_pretrained(str(folder))
    adapted = import_peft().PeftModel.from_pretrained(twin.load(), str(folder))
    twin.expect_close(
        twin.logits(adapted),
        expected,
        "a reloaded adapter gives other logits",
        "重新加载的适配器给出了不同的 logits",
        "adapter-loads-as-no-op",
    )
    if twin.settings.get("quantization_bit"):
        raise NotTestableError(
            "an adapter reloads, but merging into quantized weights rounds",
            "适配器可以重新加载，但合并到量化权重会产生舍入",
        )
    twin.expect_close(
        twin.logits(adapted.merge_and_unload()),
        expected,
        "merged and unmerged logits differ",
        "合并前后的 logits 不同",
    )
    return Text("merged and unmerged agree", "合并前后结果一致")


def quantize(twin: Twin) -> Text:
    if twin.settings.get("quantization_bit"):
        raise NotTestableError("the model is already quantized", "模型已经是量化的")
    model = twin.load()
    expected = twin.logits(model)
    has_own = hasattr(model, "quantize")
    model = twin.placed(model.quantize(4)) if has_own else _with_bitsandbytes(twin)
    is_packed = any(not tensor.is_floating_point() and tensor.dim() == 2 for tensor in model.state_dict().values())
    expect(is_packed, "no weight is packed", "没有任何权重被打包")
    logits = twin.logits(model)
    likeness = float(torch.cosine_similarity(logits.flatten(), expected.flatten(), 0))
    expect(
        likeness > 0.7,
        f"4-bit logits have a cosine of {likeness:.2f} with the original's",
        f"4 位模型与原模型 logits 的余弦相似度只有 {likeness:.2f}",
    )
    if has_own:
        _reloads_alike(twin, model, "quantized", limit=0.05)  # the scales are saved in the config's dtype
    return Text(f"4-bit logits have a cosine of {likeness:.2f}", f"4 位 logits 的余弦相似度为 {likeness:.2f}")


def save_reload(twin: Twin) -> Text:
    _reloads_alike(twin, twin.load(), "saved", TOLERANCE)
    return Text("the saved model gives the same logits", "保存后的模型给出相同的 logits")


def _reloads_alike(twin: Twin, model: Any, name: str, limit: float) -> None:
    expected = twin.logits(model)
    folder = twin.folder.with_name(name)
    model.save_pretrained(str(folder))
    again = twin.logits(twin.load(folder))
    expect_close(again, expected, "the saved model gives other logits", "保存后的模型给出了不同的 logits", limit=limit)


def _expect_buffers_as_built(twin: Twin, model: Any) -> None:
    """No checkpoint holds a buffer that the constructor computes, and a loader can leave it empty."""
    if not dict(model.named_buffers()).keys() - model.state_dict().keys():
        return
    loaded = dict(twin.load_as_saved(torch_dtype=torch.float32).named_buffers())
    for name, built in twin.built(torch_dtype=torch.float32).named_buffers():
        is_same = name in loaded and not loaded[name].is_meta and loaded[name].shape == built.shape
        is_same = is_same and torch.allclose(loaded[name].float(), built.float(), rtol=1e-2, atol=1e-6)
        expect(is_same, f"loading does not compute {name}", f"加载时没有计算 {name}")


def _require_embeddings_as_input(twin: Twin, model: Any) -> None:
    """peft's virtual tokens come that way, and some code never took them."""
    if "inputs_embeds" in inspect.signature(model.forward).parameters:
        with suppress(NotImplementedError):
            model(input_ids=None, inputs_embeds=model.get_input_embeddings()(twin.ids))
            return
    raise NotTestableError("the model's code takes no inputs_embeds", "模型代码不接受 inputs_embeds")


def _for_generate(model: Any, encoded: Any) -> dict[str, Any]:
    """Tokenizers give token types that `generate` refuses, and CogVLM cannot do without them."""
    inputs = {name: value for name, value in encoded.items() if name != "token_type_ids"}
    types = inspect.signature(model.prepare_inputs_for_generation).parameters.get("token_type_ids")
    if types and types.default is types.empty:
        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    return inputs


def _with_bitsandbytes(twin: Twin) -> Any:
    if not find_spec("bitsandbytes"):
        raise NotTestableError("bitsandbytes is not installed", "未安装 bitsandbytes")
    if twin.device != "cuda" and [*map(int, version("bitsandbytes").split(".")[:2])] < [0, 46]:
        raise NotTestableError("this bitsandbytes needs an NVIDIA GPU", "该版本的 bitsandbytes 需要 NVIDIA GPU")
    if twin.device not in ("cpu", "cuda") and twin.device not in getattr(
        import_module("bitsandbytes"), "supported_torch_devices", ()
    ):
        raise NotTestableError(f"bitsandbytes does not run on {twin.device}", f"bitsandbytes 不支持 {twin.device}")
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    place = twin.device if twin.device in ("cpu", "mps") else 0
    model = twin.load_as_saved(quantization_config=settings, device_map={"": place}, torch_dtype=torch.float32)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # that kernel fails on layers as narrow as a twin's
            module.support_avx512bf16_for_cpu = False
    return model
