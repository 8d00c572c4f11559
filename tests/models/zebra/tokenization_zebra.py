import sentencepiece
from transformers import AddedToken, PreTrainedTokenizer

from .pieces import copy_vocabulary


class ZebraTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tokenizer.model"}
    model_input_names = ["input_ids", "attention_mask"]

    def __init__(self, vocab_file, eos_token=None, **kwargs):
        super().__init__(eos_token=eos_token or AddedToken("</s>"), **kwargs)
        self.vocab_file = vocab_file
        self.pieces = sentencepiece.SentencePieceProcessor(vocab_file)
        self.mergeable_ranks = {self.pieces.IdToPiece(index): index for index in range(len(self.pieces))}

    @property
    def vocab_size(self):
        return len(self.mergeable_ranks)

    def get_vocab(self):
        return self.mergeable_ranks | self.added_tokens_encoder

    def build_prompt(self, query):
        return f"{query}<|neigh|>"

    def _tokenize(self, text):
        return self.pieces.EncodeAsPieces(text)

    def _convert_token_to_id(self, token):
        return self.pieces.PieceToId(token)

    def _convert_id_to_token(self, index):
        return self.pieces.IdToPiece(index)

    def convert_tokens_to_string(self, tokens):
        return self.pieces.DecodePieces(tokens)

    def save_vocabulary(self, save_directory, filename_prefix=None):
        return copy_vocabulary(self.vocab_file, save_directory)
