"""Failures of models that take images."""

from glm_doctor_quant.common.text import Text

from ..signature import Clue, signature_list

SIGNATURES, define = signature_list(in_code="warning")

define(
    "image-size-lost",
    Text("The tokenizer has lost the size of the model's images", "分词器丢失了模型的图像尺寸"),
    Text(
        "GLM-4V's tokenizer leaves `image_size` out when it is saved. The saved one then fails on every chat message.",
        "GLM-4V 的分词器在保存时会漏掉 `image_size`，保存后的分词器因此无法处理任何对话消息。",
    ),
    Text(
        "Copy `image_size` from `vision_config` in config.json to tokenizer_config.json.",
        "把 config.json 中 `vision_config` 下的 `image_size` 复制到 tokenizer_config.json。",
    ),
    log=(
        Clue("tokenization_chatglm.py {frames} in resize {more} 'NoneType' object cannot be interpreted as an integer"),
    ),
    repairs=("restore-image-size", "save-tokenizer-whole"),
)

define(
    "image-lost-in-padded-batch",
    Text("A padded batch silently loses its images, or misplaces them", "带填充的批次会悄悄丢掉图像，或把图像放错位置"),
    Text(
        "In training, GLM-4V overwrites the image with text embeddings as soon as one row is padded. The loss falls, but the model learns without the image. VisualGLM puts the image at the same column in every row, which is wrong for a row that is padded on the left.",
        "训练时，只要有一行带填充，GLM-4V 就会用文本嵌入覆盖图像：loss 照常下降，但模型没有看到图像。VisualGLM 把图像放在每一行的同一列，这对左侧填充的行是错的。",
    ),
    Text(
        "Repair the model's code, or use batches of one sample with no padding. Train again whatever was trained on such batches.",
        "修复模型代码，或每批只用一个样本且不做填充。已经用这类批次训练过的模型需要重新训练。",
    ),
    wrong_remedy=Text("Freezing the vision layers because they get no gradient.", "因为视觉层得不到梯度就把它们冻结。"),
    repairs=("keep-images-in-batches",),
)

define(
    "image-mask-too-short",
    Text("A padded batch with images cannot be evaluated", "带图像和填充的批次无法用于评估"),
    Text(
        "An image takes many more positions than its placeholder, and the model grows the attention mask for that only in training mode, or not at all.",
        "图像占用的位置远多于它的占位符，而模型只在训练模式下为此扩展注意力掩码，或者根本不扩展。",
    ),
    Text("Repair the model's code, or evaluate one sample at a time.", "修复模型代码，或每次只评估一个样本。"),
    wrong_remedy=Text("Leaving out the attention mask.", "不传注意力掩码。"),
    repairs=("keep-images-in-batches",),
)

define(
    "text-only-sample-fails",
    Text("The model fails on samples that have no image", "模型无法处理不带图像的样本"),
    Text(
        "It makes room for an image in the labels and the mask of every row, without asking whether the row has one.",
        "模型会在每一行的标签和掩码中为图像留出位置，却不检查该行是否有图像。",
    ),
    Text(
        "Repair the model's code. If the sample should have an image, check that truncation keeps its markers.",
        "修复模型代码。如果该样本本应带图像，请确认截断没有去掉图像标记。",
    ),
    log=(Clue("ValueError: 151339 is not in list"),),
    repairs=("keep-images-in-batches",),
)

define(
    "vision-p-tuning-broken",
    Text(
        "P-tuning fails on this vision model, or trains its image encoder",
        "该视觉模型的 P-tuning 会失败，或连图像编码器一起训练",
    ),
    Text(
        "GLM-4V gives the prefix a wrong shape. VisualGLM raises if a prefix comes with an image, and does not freeze its image encoder.",
        "GLM-4V 的前缀形状有误。VisualGLM 在同时使用前缀和图像时会报错，而且不会冻结图像编码器。",
    ),
    Text("Repair the model's code, or use LoRA.", "修复模型代码，或改用 LoRA。"),
    log=(Clue("in get_prompt {frames} RuntimeError: shape {shape} is invalid for input of size", also=("chatglm",)),),
    repairs=("repair-vision-p-tuning",),
)

IMAGE_IGNORED = define(
    "image-ignored",
    Text("The model cannot see its images", "模型看不到输入的图像"),
    Text(
        "The weights of its vision tower are missing or damaged, or its code drops their output. It still answers, from the text alone or from noise.",
        "视觉编码器的权重缺失或损坏，或者代码丢弃了它的输出。模型仍会作答，但依据的只是文本或噪声。",
    ),
    Text(
        "Download or export the model again. To merge an adapter, use `glm-doctor merge`, which keeps the tower.",
        "重新下载或导出模型。合并适配器请用 `glm-doctor merge`，它会保留视觉编码器。",
    ),
    area="weights",
    in_code=None,
)
