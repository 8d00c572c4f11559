"""Old code that fails at its first evaluation."""

import sys

import pytest
import transformers

from glm_doctor_fixes import Context, plan_repairs
from support.training import IDS, native
from support.using import installed

UNLABELLED = '''\
import transformers
from transformers import DataCollatorForSeq2Seq

class Own(transformers.Seq2SeqTrainer):
    def prediction_step(self, model, batch, prediction_loss_only, ignore_keys=None):
        """Generate."""
        return super().prediction_step(model, batch, prediction_loss_only, ignore_keys)

def rows(ids):
    return {"input_ids": ids}
'''
KEPT = 'getattr(net.config, "num_beams", 1)'
pytestmark = pytest.mark.skipif(installed("transformers", "<4.40"), reason="the collator adds no labels")


def repaired(script):
    changes = plan_repairs({"fit.py": script.encode()}, context=Context(tuple(sys.path))).changes
    return changes[0].after.decode() if changes else script


def predict(script, home, labels):
    names = {}
    exec(script, names)
    trainer = names["Own"](native(), transformers.Seq2SeqTrainingArguments(home, predict_with_generate=True))
    trainer._gen_kwargs = {"max_new_tokens": 2}
    return trainer.prediction_step(trainer.model, {"input_ids": IDS[None], "labels": labels}, False)


def test_rows_without_labels(tmp_path):
    with pytest.raises(KeyError, match="loss"):
        predict(UNLABELLED, tmp_path, None)
    script = repaired(UNLABELLED)
    assert predict(script, tmp_path, None)[0] is None
    assert predict(script, tmp_path, IDS[None])[0] == predict(UNLABELLED, tmp_path, IDS[None])[0]
    assert repaired(script) == script


@pytest.mark.parametrize(("old", "new"), [("ids}", 'ids, "labels": ids}'), ('"""Generate."""', 'del batch["labels"]')])
def test_a_script_that_sees_to_its_labels(old, new):
    assert repaired(UNLABELLED.replace(old, new)) == UNLABELLED.replace(old, new)


@pytest.mark.skipif(installed("transformers", "<5"), reason="configs still have these")
@pytest.mark.parametrize(("model", "is_known"), [("THUDM/chatglm2-6b", True), ("facebook/bart-large-cnn", False)])
def test_a_configs_setting_for_generation(model, is_known):
    load = f"from transformers import AutoModel\nnet = AutoModel.from_pretrained({model!r}, trust_remote_code=True)\n"
    read = repaired(f"{load}width = net.config.num_beams\n").removeprefix(load)
    assert read == f"width = {KEPT if is_known else 'net.config.num_beams'}\n"


@pytest.mark.skipif(installed("transformers", "<5"), reason="Trainer still has `tokenizer`")
@pytest.mark.parametrize(
    ("test", "is_renamed"), [('self.tokenizer, "pad_token_id"', True), ('self, "tokenizer"', False)]
)
def test_a_test_of_the_tokenizer_is_no_test_of_the_trainer(test, is_renamed):
    script = f"""from transformers import Trainer
class Own(Trainer):
    def pad(self):
        if hasattr({test}):
            return self.tokenizer.pad_token_id
"""
    assert repaired(script) == (script.replace(".tokenizer", ".processing_class") if is_renamed else script)
