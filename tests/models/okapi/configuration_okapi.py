from transformers import PretrainedConfig


class OkapiConfig(PretrainedConfig):
    model_type = "okapi"

    def __init__(self, vocab_size=128, hidden_size=32, num_hidden_layers=2, rope_scaling=None, **kwargs):
        self.vocab_size, self.hidden_size, self.num_hidden_layers = vocab_size, hidden_size, num_hidden_layers
        self.num_attention_heads = 2
        self.rope_scaling = rope_scaling
        super().__init__(**kwargs)
