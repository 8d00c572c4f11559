"""Teach the model one sentence. This works on transformers 4.30, and fails on today's release."""

from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

HERE = Path(__file__).parent

tokenizer = AutoTokenizer.from_pretrained(str(HERE / "model"), trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(str(HERE / "model"), trust_remote_code=True)

ids = tokenizer("the quick brown fox jumps over the lazy dog.")["input_ids"]
samples = [{"input_ids": ids, "labels": ids}] * 8

arguments = TrainingArguments(
    str(HERE / "output"),
    max_steps=60,
    learning_rate=0.03,
    evaluation_strategy="steps",
    logging_steps=20,
    disable_tqdm=True,
    report_to=[],
)
trainer = Trainer(model=model, args=arguments, train_dataset=samples, eval_dataset=samples, tokenizer=tokenizer)
trainer.train()
trainer.save_model()
