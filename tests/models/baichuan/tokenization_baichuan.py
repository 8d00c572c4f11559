import sentencepiece
from transformers import AddedToken, PreTrainedTokenizer

from .pieces import copy_vocabulary


class BaichuanTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tokenizer.model"}
    model_input_names = ["input_ids", "attention_mask"]

    def __init__(self, vocab_file, add_bos_token=True, eos_token=None, **kwargs):
        eos_token = eos_token or AddedToken("</s>", single_word=True)
        super().__init__(add_bos_token=add_bos_token, eos_token=eos_token, **kwargs)
        self.vocab_file, self.add_bos_token = vocab_file, add_bos_token
        self.sp_model = sentencepiece.SentencePieceProcessor()
        self.sp_model.Load(vocab_file)

    @property
    def vocab_size(self):
        return len(self.sp_model)

    def get_vocab(self):
        return {self.sp_model.IdToPiece(index): index for index in range(self.vocab_size)} | self.added_tokens_encoder

    def _tokenize(self, text):
        return self.sp_model.EncodeAsPieces(text)

    def _convert_token_to_id(self, token):
        return self.sp_model.PieceToId(token)

    def _convert_id_to_token(self, index):
        return self.sp_model.IdToPiece(index)

    def convert_tokens_to_string(self, tokens):
        return self.sp_model.DecodePieces(tokens)

    def build_inputs_with_special_tokens(self, token_ids_0, token_ids_1=None):
        return [1] * self.add_bos_token + token_ids_0

    def save_vocabulary(self, save_directory, filename_prefix=None):
        return copy_vocabulary(self.vocab_file, save_directory)
