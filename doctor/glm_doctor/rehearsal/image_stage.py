"""The stage for models that take images. A model that ignores its image raises nothing, and its loss still falls."""

from __future__ import annotations

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from glm_doctor_quant.common.text import Text
from glm_doctor_quant.common.towers import is_in_tower

from ..probes.live.images import Inputs, padded_batch, with_image
from .checks import NotTestableError, expect, expect_close
from .twin_model import Twin, generated

ANSWER = 4  # the tokens at the end of a row that have labels
IMAGE_LOST = "image-lost-in-padded-batch"


def image(twin: Twin) -> Text:
    model = twin.load()
    ids = twin.ids[0].tolist()
    texts = [ids, ids[:1] + ids[3:]]
    rows = [_labelled(model, text, seed) for seed, text in enumerate(texts)]
    others = [_labelled(model, text, seed) for seed, text in enumerate(texts, start=2)]
    with torch.no_grad():
        alone = torch.stack([_loss(model, row) for row in rows])
        is_seen = alone[0] != _loss(model, others[0])
        expect(is_seen, "the image does not change the loss", "图像没有影响 loss", "image-ignored")
        for is_training, side in product((True, False), ("left", "right")):
            loss = _loss(model.train(is_training), padded_batch(rows, side))
            expect(
                loss != _loss(model, padded_batch(others, side)),
                "the images do not change the loss of a padded batch",
                "图像没有影响带填充批次的 loss",
                IMAGE_LOST,
            )
            if not is_training:  # where there is no dropout
                en = f"a batch padded on the {side} has another loss than its rows alone"
                expect_close(loss, alone.mean(), en, "带填充批次的 loss 与逐行计算的不同", limit=1e-4)
    prompt = {name: value for name, value in rows[0].items() if name != "labels"}
    steps = generated(model, **prompt)[1]
    plain = model(**prompt).logits[:, -1].detach()
    expect_close(steps[:, 0], plain, "generation does not see the image", "生成时没有看到图像", "image-ignored")
    expect_close(
        steps,
        generated(model, **prompt, use_cache=False)[1],
        "generation from an image differs with and without a cache",
        "带图像的生成在有无缓存时结果不同",
    )
    _expect_gradient_in_tower(twin, model, padded_batch(rows, "right"))
    return Text(
        "the image changes the loss, also in padded batches, and the tower learns",
        "图像会影响 loss（带填充的批次也是），视觉编码器能得到梯度",
    )


def _labelled(model: Any, ids: list[int], seed: int) -> Inputs:
    if not (inputs := with_image(model, ids, seed)):
        raise NotTestableError("glm-doctor does not know how this model takes an image", "不知道该模型如何接收图像")
    labels = inputs["input_ids"].clone()
    labels[:, :-ANSWER] = -100
    return {**inputs, "labels": labels}


def _loss(model: Any, inputs: Inputs) -> Tensor:
    torch.manual_seed(0)  # so that dropout does not pass for the image's effect
    return model(**inputs).loss


def _expect_gradient_in_tower(twin: Twin, model: Any, batch: Inputs) -> None:
    layers = [name for name, module in model.named_modules() if is_in_tower(name) and isinstance(module, nn.Linear)]
    if not layers:
        raise NotTestableError("the image counts, but its tower was not found", "图像会影响 loss，但没有找到视觉编码器")
    adapted = twin.with_lora(model, layers).train()
    if (loss := _loss(adapted, batch)).requires_grad:
        loss.backward()
    learns = any(weight.grad is not None and weight.grad.any() for weight in adapted.parameters())
    expect(learns, "LoRA in the tower gets no gradient", "视觉编码器中的 LoRA 得不到梯度")
