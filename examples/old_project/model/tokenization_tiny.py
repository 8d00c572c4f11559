"""One token for each letter."""

from transformers import PreTrainedTokenizer

LETTERS = " abcdefghijklmnopqrstuvwxyz.,?"


class TinyTokenizer(PreTrainedTokenizer):
    model_input_names = ("input_ids", "attention_mask")

    def __init__(self, pad_token="<pad>", unk_token="<unk>", **kwargs):
        super().__init__(pad_token=pad_token, unk_token=unk_token, **kwargs)
        self.tokens = ["<pad>", "<unk>", *LETTERS]

    @property
    def vocab_size(self):
        return len(self.tokens)

    def get_vocab(self):
        return {token: index for index, token in enumerate(self.tokens)}

    def _tokenize(self, text):
        return list(text.lower())

    def _convert_token_to_id(self, token):
        return self.get_vocab().get(token, 1)

    def _convert_id_to_token(self, index):
        return self.tokens[index]

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens)

    def save_vocabulary(self, save_directory, filename_prefix=None):
        return ()
