from transformers import PreTrainedTokenizer

from .pieces import copy_vocabulary, pad_left


class ChatGLM4Tokenizer(PreTrainedTokenizer):
    """One token for each byte below 123. The special tokens are in tokenizer_config.json."""

    vocab_files_names = {"vocab_file": "tokenizer.model"}
    model_input_names = ["input_ids", "attention_mask", "position_ids"]

    def __init__(self, vocab_file, **kwargs):
        self.vocab_file = vocab_file
        self.mergeable_ranks = {bytes([rank]): rank for rank in range(123)}
        super().__init__(**kwargs)

    @property
    def vocab_size(self):
        return len(self.mergeable_ranks)

    def get_vocab(self):
        return self.mergeable_ranks | self.added_tokens_encoder

    def _tokenize(self, text):
        return [bytes([rank]) for rank in text.encode()]

    def _convert_token_to_id(self, token):
        return self.mergeable_ranks[token]

    def _convert_id_to_token(self, index):
        return bytes([index])

    def convert_tokens_to_string(self, tokens):
        return b"".join(token for token in tokens if isinstance(token, bytes)).decode()

    def build_inputs_with_special_tokens(self, token_ids_0, token_ids_1=None):
        if token_ids_1 is not None:
            return token_ids_0 + token_ids_1 + [self.convert_tokens_to_ids("<eos>")]
        return token_ids_0

    def save_vocabulary(self, save_directory, filename_prefix=None):
        return copy_vocabulary(self.vocab_file, save_directory)

    def _pad(self, encoded_inputs, max_length=None, padding_strategy="do_not_pad", **kwargs):
        return pad_left(self, encoded_inputs, max_length, padding_strategy)
