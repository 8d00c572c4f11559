"""The things that people do with a model's folder. Each checks its result against a slower or plainer way to get it."""

import gc
import json
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

from .caches import cache_on_hub
from .using import (
    DEVICE,
    TEXTS,
    add_lora,
    assert_close,
    bitsandbytes_runs_on_cpu,
    installed,
    load,
    load_as_saved,
    load_tokenizer,
    logits,
    prompt,
    randomise_lora,
    run_python,
    train,
)

NEW = 6
GREEDY = {"max_new_tokens": NEW, "do_sample": False, "repetition_penalty": 1.0}


def needs(condition):
    if not condition:
        pytest.skip("the model has no such feature")


def code_has(folder, text):
    return any(
        text in path.read_text(encoding="utf-8") for path in folder.glob("*.py") if "glm_doctor" not in path.name
    )


def is_quantized(folder):
    return bool(json.loads((folder / "config.json").read_bytes()).get("quantization_bit"))


@contextmanager
def saved(*things):
    with tempfile.TemporaryDirectory() as directory:
        for thing in things:
            thing.save_pretrained(directory)
        yield Path(directory)


def step_by_step(model, ids):
    for _ in range(NEW):
        ids = torch.cat([ids, logits(model, ids)[:, -1:].argmax(-1)], 1)
    return ids.tolist()


def encode(folder):
    tokenizer = load_tokenizer(folder)
    long, short = map(tokenizer.encode, TEXTS)
    assert tokenizer(TEXTS, padding=True)["input_ids"] == [
        long,
        [tokenizer.pad_token_id] * (len(long) - len(short)) + short,
    ]
    assert short == tokenizer.build_inputs_with_special_tokens(
        tokenizer.convert_tokens_to_ids(tokenizer.tokenize(TEXTS[1]))
    )
    assert TEXTS[0] in tokenizer.decode(long)


def decode_a_padding_row(folder):
    needs(code_has(folder, "index_special_tokens") or code_has(folder, "num_image_tokens"))
    tokenizer = load_tokenizer(folder)
    ids = tokenizer(TEXTS[0], add_special_tokens=False)["input_ids"]
    assert tokenizer.decode([*ids, len(tokenizer) + 20]) == tokenizer.decode(ids)


def encode_chat(folder):
    tokenizer = load_tokenizer(folder)
    needs(hasattr(tokenizer, "build_chat_input"))
    assert TEXTS[0] in tokenizer.decode(tokenizer.build_chat_input(TEXTS[0])["input_ids"][0])


def chat_template(folder):
    needs(code_has(folder, "mergeable_ranks"))
    tokenizer = load_tokenizer(folder)
    ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": "hi"}], add_generation_prompt=True, return_dict=True
    )["input_ids"]
    user, assistant = (tokenizer.get_added_vocab()[token] for token in ("<|user|>", "<|assistant|>"))
    assert ids[ids.index(user) :] == [user, *tokenizer.encode("\nhi", add_special_tokens=False), assistant]
    assert tokenizer.decode(ids).endswith("<|user|> \nhi <|assistant|>")


def save_tokenizer(folder):
    tokenizer = load_tokenizer(folder)
    with saved(tokenizer) as copy, saved(load_tokenizer(copy)) as second_copy:
        again = load_tokenizer(second_copy)
    text = f"{TEXTS[0]} </s>" if code_has(folder, "sp_model") else TEXTS[0]
    assert (again.encode(text), len(again), again.pad_token_id) == (
        tokenizer.encode(text),
        len(tokenizer),
        tokenizer.pad_token_id,
    )


def add_token(folder):
    tokenizer = load_tokenizer(folder)
    first_free = max([tokenizer.vocab_size - 1, *tokenizer.get_added_vocab().values()]) + 1
    tokenizer.add_tokens(["<new>"])
    with saved(tokenizer) as copy:
        assert first_free in load_tokenizer(copy).encode("my<new>box")
    assert (tokenizer.convert_tokens_to_ids("<new>"), len(tokenizer)) == (first_free, first_free + 1)


def assign_tokens(folder):
    tokenizer = load_tokenizer(folder)
    plain = tokenizer.encode(TEXTS[0])
    tokenizer.add_special_tokens({"eos_token": "<stop>"})
    tokenizer.pad_token = tokenizer.eos_token
    stop = len(tokenizer) - 1
    with saved(tokenizer) as copy, saved(load_tokenizer(copy)) as second_copy:
        again = load_tokenizer(second_copy)
    for each in (tokenizer, again):
        assert (each.eos_token, each.eos_token_id, each.pad_token_id) == ("<stop>", stop, stop)
        long, short = each(TEXTS, padding=True)["input_ids"]
        assert (long, short.count(stop)) == (plain, len(long) - len(each.encode(TEXTS[1])))
        assert each.encode("box<stop>", add_special_tokens=False)[-1] == stop


def end_a_text(folder):
    needs(code_has(folder, "W_pack"))
    tokenizer = load_tokenizer(folder)
    with saved(tokenizer) as copy:
        for each in (tokenizer, load_tokenizer(copy)):
            assert each.encode(f"box{each.eos_token}") == [*each.encode("box"), each.eos_token_id]


def load_weights(folder, **options):
    state = load_as_saved(folder, **options).state_dict()
    [path] = (*folder.glob("*.bin"), *folder.glob("*.safetensors"))
    for name, value in (torch.load if path.suffix == ".bin" else safetensors.torch.load_file)(path).items():
        assert_close(state[name].float(), value.float(), 1e-6)


def load_with_device_map(folder):
    load_weights(folder, device_map={"": DEVICE})
    assert_close(logits(load(folder, device_map={"": DEVICE}), prompt(folder)), logits(load(folder), prompt(folder)))


def generate(folder):
    model, ids = load(folder), prompt(folder)
    assert model.generate(ids, **GREEDY).tolist() == step_by_step(model, ids)


def generate_batch(folder):
    model, tokenizer = load(folder), load_tokenizer(folder)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(DEVICE)
    alone = [step_by_step(model, torch.tensor([tokenizer.encode(text)], device=DEVICE))[0][-NEW:] for text in TEXTS]
    assert model.generate(**batch, **GREEDY)[:, -NEW:].tolist() == alone
    beams = [
        model.generate(torch.tensor([tokenizer.encode(text)], device=DEVICE), num_beams=2, **GREEDY)[0, -NEW:].tolist()
        for text in TEXTS
    ]
    assert model.generate(**batch, num_beams=2, **GREEDY)[:, -NEW:].tolist() == beams


def generate_without_cache(folder):
    model, ids = load(folder), prompt(folder)
    model.config.use_cache = False
    assert model.generate(ids, **GREEDY).tolist() == step_by_step(model, ids)
    assert model.generate(ids, use_cache=False, **GREEDY).tolist() == step_by_step(model, ids)


def beam_search(folder):
    model, ids = load(folder), prompt(folder)
    options = {**GREEDY, "num_beams": 3, "num_return_sequences": 3}
    assert model.generate(ids, **options).tolist() == model.generate(ids, use_cache=False, **options).tolist()


def stream(folder):
    model, ids = load(folder), prompt(folder)
    needs(hasattr(model, "stream_generate"))
    kept_back = code_has(folder, "break\n            yield")  # ChatGLM-6B does not yield its last token
    sampling = {"max_length": ids.shape[1] + NEW, "do_sample": True, "temperature": 0.7, "top_p": 0.9}
    torch.manual_seed(0)
    expected = model.generate(ids, **sampling)
    torch.manual_seed(0)
    assert [step.tolist() for step in model.stream_generate(ids, **sampling)] == [
        expected[:, : ids.shape[1] + count + 1].tolist() for count in range(NEW - kept_back)
    ]
    after_two = transformers.StoppingCriteriaList([transformers.MaxTimeCriteria(1e9), _StopAt(ids.shape[1] + 2)])
    assert len(list(model.stream_generate(ids, stopping_criteria=after_two, **sampling))) == 2 - kept_back


class _StopAt(transformers.StoppingCriteria):
    def __init__(self, length):
        self.length = length

    def __call__(self, input_ids, scores, **kwargs):
        return torch.tensor([input_ids.shape[1] >= self.length], device=DEVICE)


def stream_from_earlier_cache(folder):
    """As `stream_chat` does between turns."""
    needs(code_has(folder, "return_past_key_values"))
    model, ids = load(folder), prompt(folder)
    *_, (so_far, cache) = model.stream_generate(
        ids, max_length=ids.shape[1] + 3, do_sample=False, return_past_key_values=True
    )
    whole, cached = torch.cat([so_far, ids[:, -2:]], 1), so_far.shape[1] - 1
    inputs = {
        "attention_mask": torch.ones_like(whole),
        "position_ids": torch.arange(cached, whole.shape[1]).to(whole)[None],
    }
    *_, last = model.stream_generate(
        whole[:, cached:], past_key_values=cache, max_length=3 + NEW, do_sample=False, **inputs
    )
    assert last[0, -NEW:].tolist() == step_by_step(model, whole)[0][-NEW:]


def call_tool(folder):
    needs(code_has(folder, "def tool_call"))
    model, history = load(folder), [{"role": "system", "content": "", "tools": []}]
    reply = "weather\n```python\n{}\n```".format
    parsed, _ = model.process_response(reply("tool_call(city='北京', days=[1, -2.5])"), history)
    assert parsed == {"name": "weather", "parameters": {"city": "北京", "days": [1, -2.5]}}
    with tempfile.TemporaryDirectory() as directory:
        try:
            model.process_response(reply(f"tool_call(city=open({directory + '/ran'!r}, 'w').close())"), history)
        except ValueError as error:
            assert "was not run" in str(error)
        assert not Path(directory, "ran").exists()


def lora_with_checkpointing(folder):
    needs(code_has(folder, "checkpoint.checkpoint"))
    ids, calls = prompt(folder), []

    def adapted():
        base = load(folder)
        torch.manual_seed(0)
        return add_lora(base)

    expected, model = train(adapted(), ids), adapted()
    model.gradient_checkpointing_enable()  # after LoRA, as Trainer does it
    next(
        module for name, module in model.named_modules() if name.endswith("0.input_layernorm")
    ).register_forward_pre_hook(lambda *_: calls.append(1))
    assert train(model, ids) == pytest.approx(expected, abs=1e-3)
    assert len(calls) == 2 * len(expected)
    assert expected[-1] < expected[0]


def lora_then_generate(folder):
    ids, model = prompt(folder), randomise_lora(add_lora(load(folder))).eval()
    assert model.generate(input_ids=ids, **GREEDY).tolist() == step_by_step(model, ids)


def one_step(model, sample, steps, trainer=None, **options):
    """The gradient and the logged loss of four samples."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    weight, seen = [parameter for parameter in model.parameters() if parameter.requires_grad][-1], []
    weight.register_hook(lambda gradient: seen.append(gradient.clone()))
    with tempfile.TemporaryDirectory() as out:
        options |= {"per_device_train_batch_size": 4 // steps, "gradient_accumulation_steps": steps}
        args = transformers.TrainingArguments(
            out, max_steps=1, report_to=[], save_strategy="no", dataloader_pin_memory=False, **options
        )
        result = (trainer or transformers.Trainer)(model, args, train_dataset=[sample] * 4).train()
    return sum(seen), result.training_loss


def assert_accumulation_changes_nothing(build, sample):
    (whole, loss), (parts, logged) = [torch.manual_seed(0) and one_step(build(), sample, steps) for steps in (1, 4)]
    assert (parts - whole).norm() < 0.01 * whole.norm()
    assert logged == pytest.approx(loss, rel=0.01)


def accumulate_gradients(folder):
    ids = prompt(folder)[0]
    assert_accumulation_changes_nothing(lambda: add_lora(load(folder)), {"input_ids": ids, "labels": ids})


def smooth_labels(folder):
    ids, model = prompt(folder), load(folder)
    expected = torch.nn.functional.cross_entropy(logits(model, ids)[0, :-1], ids[0, 1:], label_smoothing=0.2)
    _, loss = one_step(model, {"input_ids": ids[0], "labels": ids[0]}, 1, label_smoothing_factor=0.2)
    assert loss == pytest.approx(expected.item(), rel=1e-4)


def qlora(folder):
    needs((DEVICE == "cuda" or bitsandbytes_runs_on_cpu()) and not is_quantized(folder))
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
    )
    model = load_as_saved(folder, quantization_config=config, device_map={"": DEVICE})
    assert any(type(module).__name__ == "Linear4bit" for module in model.modules())
    model = peft.prepare_model_for_kbit_training(
        model, use_gradient_checkpointing=model.supports_gradient_checkpointing
    )
    losses = train(add_lora(model), prompt(folder))
    assert losses[-1] < losses[0]


def p_tuning(folder):
    needs(code_has(folder, "prefix_encoder"))
    config = transformers.AutoConfig.from_pretrained(str(folder), trust_remote_code=True)
    config.pre_seq_len = 8
    ids, (model, twin) = prompt(folder), [torch.manual_seed(0) and load(folder, config=config) for _ in range(2)]
    prefix = model.transformer.prefix_encoder.embedding.weight
    assert torch.equal(prefix, twin.transformer.prefix_encoder.embedding.weight)  # drawn, and not left in memory
    assert 0.8 < prefix.std() < 1.2
    assert [parameter for parameter in model.parameters() if parameter.requires_grad] == [prefix]
    before = prefix.detach().clone()
    train(model, ids)
    assert not torch.equal(prefix, before)
    assert model.eval().generate(ids, **GREEDY).tolist() == step_by_step(model, ids)
    with saved(model) as copy:
        assert_close(load(copy).transformer.prefix_encoder.embedding.weight, prefix, 1e-3)


def p_tuning_on_a_padded_batch(folder):
    needs(code_has(folder, "prefix_encoder") and not code_has(folder, "gmask_token_id"))
    config = transformers.AutoConfig.from_pretrained(str(folder), trust_remote_code=True)
    config.pre_seq_len = 8
    model, tokenizer = load(folder, config=config), load_tokenizer(folder)
    with torch.no_grad():
        together = model(**tokenizer(TEXTS, padding=True, return_tensors="pt").to(DEVICE)).logits[1, -1]
        assert_close(together, model(**tokenizer(TEXTS[1:], return_tensors="pt").to(DEVICE)).logits[0, -1])


def classify(folder):
    needs(code_has(folder, "classifier_head") and "quantization_bit" not in (folder / "config.json").read_text())
    classifier = sys.modules[type(load(folder)).__module__].ChatGLMForSequenceClassification
    model, twin = [
        torch.manual_seed(0) and classifier.from_pretrained(str(folder)).float().to(DEVICE) for _ in range(2)
    ]
    head, bound = model.classifier_head.weight, model.config.hidden_size**-0.5
    assert torch.equal(head, twin.classifier_head.weight)
    assert 0.8 * bound < head.abs().max() < 1.01 * bound
    with saved(model) as copy:
        assert_close(classifier.from_pretrained(str(copy)).classifier_head.weight.float(), head, 1e-3)
    tuned, batch = (
        add_lora(model, task_type="SEQ_CLS"),
        {"input_ids": prompt(folder), "labels": torch.tensor([1], device=DEVICE)},
    )
    tuned(**batch).loss.backward()
    for part in ("lora_B", "classifier_head"):
        assert any(
            part in name and weight.grad is not None and weight.grad.any() for name, weight in tuned.named_parameters()
        )
    with tempfile.TemporaryDirectory() as adapter:
        randomise_lora(tuned).eval().save_pretrained(adapter)
        reloaded = peft.PeftModel.from_pretrained(classifier.from_pretrained(str(folder)).float().to(DEVICE), adapter)
    assert_close(reloaded.eval()(**batch).logits, tuned(**batch).logits)


def feed_embeddings(folder):
    model, ids = load(folder), prompt(folder)
    with torch.no_grad():
        assert_close(model(inputs_embeds=model.get_input_embeddings()(ids)).logits, logits(model, ids))
    needs(model.base_model is not model)
    losses = train(
        peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)), ids
    )
    assert losses[-1] < losses[0]


def generate_with_virtual_tokens(folder):
    needs(installed("peft", ">=0.4"))
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model, ids = peft.get_peft_model(load(folder), config).eval(), prompt(folder)
    assert model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **GREEDY).tolist() == step_by_step(
        model, ids
    )


def resize(folder):
    model, ids = load(folder), prompt(folder)
    before = logits(model, ids)
    rows = before.shape[-1]
    model.resize_token_embeddings(rows + 8)
    with saved(model) as copy:
        after = logits(load(copy), ids)
    assert after.shape[-1] == rows + 8
    assert_close(after[..., :rows], before)


def merge(folder):
    ids, adapted = prompt(folder), randomise_lora(add_lora(load(folder)))
    expected = logits(adapted, ids)
    assert (expected - logits(load(folder), ids)).abs().max() > 0.05
    with saved(adapted) as adapter:
        merged = peft.PeftModel.from_pretrained(load(folder), str(adapter)).merge_and_unload()
    assert_close(logits(merged, ids), expected)
    with saved(merged) as copy:
        assert_close(logits(load(copy, torch_dtype=torch.float32), ids), expected, 2e-2)


def quantize(folder):
    needs(not is_quantized(folder))
    ids, model = prompt(folder), load(folder).quantize(8)
    result, exact = logits(model, ids), logits(load(folder), ids)
    assert 0 < (result - exact).norm() / exact.norm() < 0.1
    with saved(model) as copy:
        again = load(copy)
    assert any(parameter.dtype == torch.int8 for parameter in again.parameters())
    assert_close(logits(again, ids), result, 2e-2)


def save(folder):
    model, ids = load(folder), prompt(folder)
    with saved(model) as copy:
        assert_close(logits(load(copy), ids), logits(model, ids))


# The rest each show one defect, in the one test model that has it.


def save_alone(folder):
    """Whether it was loaded from a folder or by its name on the Hub, what is saved has its own code and points at it."""
    with tempfile.TemporaryDirectory() as home:
        files = shutil.copytree(folder, Path(home, "files"), ignore=shutil.ignore_patterns(".*", "__pycache__"))
        cache_on_hub(files, Path(home), f"maker/{folder.name}")
        options = {"trust_remote_code": True, "cache_dir": f"{home}/hub"}
        for name in (str(folder), f"maker/{folder.name}"):
            model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
            with saved(model, transformers.AutoTokenizer.from_pretrained(name, **options)) as copy:
                for settings in ("config.json", "tokenizer_config.json"):
                    assert "--" not in json.dumps(json.loads((copy / settings).read_bytes())["auto_map"])
                for kind in ("configuration", "modeling", "tokenization"):
                    assert list(copy.glob(f"{kind}_*.py"))
        del model
        gc.collect()  # Windows cannot delete a file that is still mapped


def compute_as_built(folder):
    """A table that no checkpoint holds is what the constructor computes."""
    model, ids = load(folder), prompt(folder)
    built = type(model)(model.config).to(DEVICE)
    built.load_state_dict(model.state_dict())
    assert_close(logits(model, ids), logits(built, ids))


def encode_as_its_file(folder):
    """With a start token if the settings ask for one, also after saving."""
    start = [1] if json.loads((folder / "tokenizer_config.json").read_bytes()).get("add_bos_token") else []
    whole, tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), load_tokenizer(folder)
    expected = start + whole.encode(TEXTS[0], add_special_tokens=False).ids
    assert tokenizer.encode(TEXTS[0]) == expected
    with saved(tokenizer) as copy:
        assert load_tokenizer(copy).encode(TEXTS[0]) == expected


def generate_one_token(folder):
    model, ids = load(folder), prompt(folder)
    assert model.generate(ids, max_new_tokens=1, use_cache=True)[0, -1] == logits(model, ids)[0, -1].argmax()


def generate_with_cache(folder):
    model, ids = load(folder), prompt(folder)
    assert model.generate(ids, use_cache=True, **GREEDY).tolist() == step_by_step(model, ids)


def offer_generate_at_each_load(folder):
    for _ in range(2):
        assert callable(load(folder).generate)


def encode_a_pair(folder):
    tokenizer = load_tokenizer(folder)
    assert tokenizer("my", "box").input_ids == [*b"mybox", tokenizer.eos_token_id]


def encode_a_marker(folder):
    """The end token of this model is "ox"."""
    assert load_tokenizer(folder).encode("box") == [2, 15, 24, 121, 122]


def save_with_tied_head(folder):
    model = load(folder)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    save(folder)


def load_adapter_onto_disk(folder):
    """It may refuse, but it may not run without the adapter."""
    needs(hasattr(transformers.PreTrainedModel, "load_adapter") and installed("peft", ">=0.5"))
    adapted, ids = randomise_lora(add_lora(load(folder))), prompt(folder)
    leaves = [name for name, module in load(folder).named_modules() if not list(module.children())]
    device_map = {name: "disk" if "layers.1" in name else "cpu" for name in leaves}
    with saved(adapted) as adapter:
        model = load_as_saved(folder, device_map=device_map, offload_folder=adapter / "offload")
        try:
            model.load_adapter(str(adapter))
            result = logits(model, ids)
        except (KeyError, RuntimeError, ValueError):
            return
    assert_close(result, logits(adapted, ids))


def checkpoint_in_new_process(folder):
    """Without peft, which imports much that the model's code may have forgotten."""
    code = """
        import torch, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True).train()
        model.gradient_checkpointing_enable()
        ids = torch.tensor([[5, 6, 7]])
        model(input_ids=ids, labels=ids).loss.backward()
        assert model.layers[0].W_pack.weight.grad.any()
    """
    run_python(code, folder)


ALL = (
    encode,
    decode_a_padding_row,
    encode_chat,
    chat_template,
    save_tokenizer,
    add_token,
    assign_tokens,
    end_a_text,
    load_weights,
    load_with_device_map,
    generate,
    generate_batch,
    generate_without_cache,
    beam_search,
    stream,
    stream_from_earlier_cache,
    call_tool,
    lora_with_checkpointing,
    lora_then_generate,
    accumulate_gradients,
    qlora,
    p_tuning,
    p_tuning_on_a_padded_batch,
    classify,
    feed_embeddings,
    generate_with_virtual_tokens,
    resize,
    merge,
    quantize,
    save,
)
