"""Another project's quantizer that has no code for the model."""

from __future__ import annotations

from glm_doctor_quant.common.text import Text

from ..signature import Clue, clues, signature_list

SIGNATURES, define = signature_list()

define(
    "quantizer-lacks-model",
    Text("The quantizer does not know this model", "量化工具不认识这个模型"),
    Text(
        "AutoAWQ, AutoGPTQ, GPTQModel and LMDeploy each have a list of the models that they can quantize or load.",
        "AutoAWQ、AutoGPTQ、GPTQModel 和 LMDeploy 都只能量化或加载各自列表中的模型。",
    ),
    Text(
        "Try its newest release, or GPTQModel in place of AutoGPTQ. Or quantize the float model with `glm-doctor quantize MODEL --bits 4 --out DIR`, which needs no GPU.",
        "请试试它的最新版本，或用 GPTQModel 代替 AutoGPTQ。也可以用 `glm-doctor quantize MODEL --bits 4 --out DIR` 量化浮点模型，它不需要 GPU。",
    ),
    Text("Editing `model_type` in config.json.", "修改 config.json 中的 `model_type`。"),
    area="model",
    log=(
        Clue("TypeError: {name} isn't supported yet", also=("check_and_get_model_type",)),
        *clues(
            "chatglm isn't supported yet",
            "awq quantization isn't supported yet",
            "Currently, quantification and calibration of {name} are not supported",
        ),
    ),
)
