import numpy
from transformers import PreTrainedTokenizer

from .pieces import copy_vocabulary

GMASK, START = 121, 122


class ChatGLMTokenizer(PreTrainedTokenizer):
    """One token for each character, after `num_image_tokens` unused ids."""

    vocab_files_names = {"vocab_file": "tokenizer.model"}
    model_input_names = ["input_ids", "attention_mask", "position_ids"]

    def __init__(self, vocab_file, num_image_tokens=5, end_token="ox", **kwargs):
        super().__init__(end_token=end_token, **kwargs)
        self.vocab_file, self.end_token = vocab_file, end_token
        unused = [f"<image_{index}>" for index in range(num_image_tokens)]
        self.tokens = ["<pad>", *unused, *"abcdefghijklmnopqrstuvwxyz "]
        self.tokens.extend(f"<marker_{index}>" for index in range(len(self.tokens), 123))

    @property
    def vocab_size(self):
        return len(self.tokens)

    def get_vocab(self):
        return {token: index for index, token in enumerate(self.tokens)} | self.added_tokens_encoder

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return self.tokens.index(token) if token in self.tokens else None

    def _convert_id_to_token(self, index):
        return self.tokens[index]

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens)

    def build_inputs_with_special_tokens(self, token_ids_0, token_ids_1=None):
        token_ids_0 += [GMASK, START]
        return token_ids_0

    def save_vocabulary(self, save_directory, filename_prefix=None):
        return copy_vocabulary(self.vocab_file, save_directory)

    def _pad(
        self,
        encoded_inputs,
        max_length=None,
        padding_strategy=None,
        pad_to_multiple_of=None,
        return_attention_mask=None,
    ):
        if max_length is not None:  # only a padded batch has a mask, of four dimensions, and two rows of positions
            ids = encoded_inputs["input_ids"]
            gap, places = max_length - len(ids), numpy.arange(len(ids))
            blocked = (places > places[:, None]) & (places == len(ids) - 1)
            positions = [numpy.minimum(places, len(ids) - 2), places == len(ids) - 1]
            encoded_inputs["attention_mask"] = numpy.pad(
                blocked[None], [(0, 0), (gap, 0), (gap, 0)], constant_values=True
            )
            encoded_inputs["position_ids"] = numpy.pad(positions, [(0, 0), (gap, 0)])
            encoded_inputs["input_ids"] = [self.pad_token_id] * gap + ids
        return encoded_inputs
