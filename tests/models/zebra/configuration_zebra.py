from transformers import PretrainedConfig


class ZebraConfig(PretrainedConfig):
    model_type = "zebra"
    attribute_map = {"vocab_size": "words"}

    def __init__(self, words=128, width=32, depth=2, **kwargs):
        self.words, self.width, self.depth = words, width, depth
        self.hidden_size, self.num_hidden_layers, self.num_attention_heads = width, depth, 2  # for peft
        super().__init__(**kwargs)
