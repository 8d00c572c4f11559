"""Behaviour of the wired-in code that the journeys do not reach."""

import copy
import json
import pickle

import pytest
import torch
import transformers

from glm_doctor_fixes.runtime.norms import cast_at_boundary
from glm_doctor_fixes.runtime.tool_calls import read_tool_call
from glm_doctor_quant import quantize_model
from support.journeys import NEW, chat_template, saved, step_by_step
from support.models import SPECIAL, edit, lay_out, reference_logits, repair, weights
from support.using import (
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


def test_a_repaired_folder_and_its_saved_copy_need_no_glm_doctor(model_folder, tmp_path):
    folder = model_folder("glm2-int4")
    code = """
        sys.modules.update(glm_doctor=None, glm_doctor_fixes=None, glm_doctor_quant=None)
        import peft, torch, transformers
        load = lambda path: transformers.AutoModelForCausalLM.from_pretrained(path, trust_remote_code=True)
        load(sys.argv[1]).save_pretrained(sys.argv[2])
        config = peft.LoraConfig(r=2, lora_alpha=2, lora_dropout=0.0, target_modules=["query_key_value"])
        torch.save(peft.get_peft_model(load(sys.argv[2]), config)(torch.arange(9)[None]).logits[0], sys.argv[3])
    """
    run_python(code, folder, tmp_path / "standalone", tmp_path / "logits")
    assert_close(torch.load(tmp_path / "logits"), reference_logits(weights("glm2", 4), torch.arange(9), 4), 1e-4)


def test_code_that_a_script_imports_directly_still_imports(tmp_path):
    folder = lay_out("glm2", tmp_path / "project")
    for path in folder.glob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"\nfrom .", b"\nfrom "))
    code = """
        sys.path.insert(0, sys.argv[1])
        import torch
        from modeling_chatglm import ChatGLMForConditionalGeneration
        from tokenization_chatglm import ChatGLMTokenizer
        ids = ChatGLMTokenizer.from_pretrained(sys.argv[1])(["my box"], return_tensors="pt")["input_ids"]
        assert ChatGLMForConditionalGeneration.from_pretrained(sys.argv[1]).generate(ids, max_new_tokens=2).shape[1] == ids.shape[1] + 2
    """
    run_python(code, repair(folder))


def test_what_is_saved_has_the_settings_that_old_releases_read(model_folder):
    folder = model_folder("glm4")
    with saved(load(folder).bfloat16(), load_tokenizer(folder)) as copy:
        config, settings = (json.loads((copy / name).read_bytes()) for name in ("config.json", "tokenizer_config.json"))
    assert config["torch_dtype"] == "bfloat16"
    assert "<|user|>" in settings["chat_template"]
    assert not isinstance(settings.get("extra_special_tokens"), list)


def test_streams_interleave_and_stop_at_any_end_token(model_folder):
    model, ids = load(model_folder("glm2")), prompt(model_folder("glm2"))
    prompts = [ids, ids[:, :5]]
    streams = [model.stream_generate(start, max_new_tokens=NEW, return_past_key_values=True) for start in prompts]
    *_, last = zip(*streams)
    for start, (result, cache) in zip(prompts, last):
        assert result.tolist() == step_by_step(model, start)
        assert cache[0][0].shape[2] == result.shape[1] - 1
    first, second, *_ = step_by_step(model, ids)[0][-NEW:]
    assert len(list(model.stream_generate(ids, max_new_tokens=NEW, eos_token_id=[127, second]))) == 1 + (
        first != second
    )
    with pytest.raises(ValueError, match="no_such_option"):
        next(model.stream_generate(ids, no_such_option=1))


def test_a_stream_that_kept_its_last_token_back_still_does(tmp_path):
    folder = lay_out("glm2", tmp_path / "keeps_back")
    edit(
        folder / "modeling_chatglm.py",
        "            yield (",
        "            if stop(input_ids, None):\n                break\n            yield (",
    )
    assert len(list(load(repair(folder)).stream_generate(prompt(folder), max_new_tokens=NEW))) == NEW - 1


def test_text_is_not_split_at_the_models_own_markers(model_folder):
    characters = [2, 15, 24, 121, 122]  # the end token of this model is "ox"
    assert load_tokenizer(model_folder("glm1")).encode("box") == characters
    unrepaired = load_tokenizer(model_folder("glm1", without=("keep-own-markers-private",)))
    assert (unrepaired.encode("box") == characters) == installed("transformers", "<5")


def test_generation_settings_are_saved_without_the_hub_token(model_folder):
    model = load(model_folder("baichuan"))
    model.generation_config.token, model.generation_config.user_token_id = "secret", 95
    model.generation_config._from_model_config = False
    with saved(model) as copy:
        assert b"secret" not in (copy / "generation_config.json").read_bytes()
        assert load(copy).generation_config.user_token_id == 95


def test_quantizing_again_keeps_a_merged_adapter(model_folder):
    folder = model_folder("glm2-int4")
    adapted, ids = randomise_lora(add_lora(load(folder))), prompt(folder)
    expected = logits(adapted, ids)
    assert_close(logits(adapted.merge_and_unload().quantize(4), ids), expected)


def test_glm4_reads_the_token_files_that_other_releases_save(tmp_path):
    folder = lay_out("glm4", tmp_path / "token_files")
    (folder / "added_tokens.json").write_text(json.dumps({token: 123 + index for index, token in enumerate(SPECIAL)}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"additional_special_tokens": SPECIAL}))
    chat_template(repair(folder))


def test_padding_rows_are_kept(model_folder, caplog):
    assert load(model_folder("glm2")).resize_token_embeddings(62).weight.shape[0] == 128
    assert "keep their 128 rows" in caplog.text


@pytest.mark.parametrize(("name", "first"), [("glm2", 512), ("baichuan", 128)])
def test_rows_that_are_not_padding_are_cut(model_folder, name, first):
    model, ids = load(model_folder(name)), torch.arange(9)[None]
    expected = logits(model, ids)[..., :100]
    model.resize_token_embeddings(first)
    model.resize_token_embeddings(100)
    with saved(model) as copy:
        assert_close(logits(load(copy), ids), expected)


def test_baichuan_quantizes_alike_on_a_gpu_and_in_groups(model_folder, monkeypatch):
    folder = model_folder("baichuan")
    model, ids = load(folder), prompt(folder)
    with monkeypatch.context() as gpu:
        gpu.setattr(torch.cuda, "is_available", lambda: True)
        assert model.quantize(0).quantize(4, device=ids.device) is model
    assert model.layers[0].down_proj.weight_scale.shape == (32, 2)
    assert load(folder).quantize(8).layers[0].down_proj.weight_scale.shape == (32,)
    with saved(model) as copy:
        assert_close(logits(load(copy), ids), logits(model, ids))
    losses = train(add_lora(model), ids)
    assert losses[-1] < losses[0]


def test_a_baichuan_checkpoint_with_one_scale_a_row_keeps_it(model_folder):
    folder = model_folder("baichuan")
    model, ids = quantize_model(load(folder), 4), prompt(folder)
    with saved(model) as copy:
        assert_close(logits(load(copy), ids), logits(model, ids))


@pytest.mark.parametrize("without", [(), ("mend-norm-head",)])
def test_an_offloaded_head_stays_normalised(model_folder, tmp_path, without):
    folder = model_folder("baichuan-once", without)
    device_map = {"embed_tokens": "cpu", "layers": "cpu", "lm_head": "disk"}
    model, ids = load(folder, device_map=device_map, offload_folder=tmp_path), prompt(folder)
    expected = logits(load(folder), ids)
    assert_close(logits(model, ids), expected)
    assert torch.allclose(logits(model, ids).cpu(), expected.cpu(), atol=1e-3) == (not without)


def test_tied_tables_are_resized_once(model_folder):
    model = load(model_folder("baichuan"))
    model.lm_head.weight = model.embed_tokens.weight
    assert model.resize_token_embeddings(131).weight is model.lm_head.weight
    assert model.lm_head.weight.shape == (131, 32)


@pytest.mark.skipif(installed("transformers", "<5"), reason="earlier releases raise by themselves")
def test_an_adapter_is_not_lost_in_a_layer_on_disk(model_folder, tmp_path):
    folder = model_folder("glm2")
    ids, adapted = prompt(folder), randomise_lora(add_lora(load(folder)))
    adapted.save_pretrained(tmp_path / "adapter")
    whole = load(folder)
    leaves = [name for name, module in whole.named_modules() if not list(module.children())]
    device_map = {name: "disk" if "layers.1" in name else "cpu" for name in leaves}
    offloaded = load_as_saved(folder, device_map=device_map, offload_folder=tmp_path / "offload")
    with pytest.raises(RuntimeError, match="offloaded to disk"):
        offloaded.load_adapter(str(tmp_path / "adapter"))
    whole.load_adapter(str(tmp_path / "adapter"))
    assert_close(logits(whole, ids), logits(adapted, ids))


def test_right_padding_is_not_silently_done_on_the_left(model_folder):
    if installed("transformers", "<4.45"):
        pytest.skip("no such argument")
    with pytest.raises(AssertionError):
        load_tokenizer(model_folder("glm2"))(["my", "my box"], padding=True, padding_side="right")


@pytest.mark.skipif(installed("transformers", ">=4.36"), reason="the original draws no prefix here")
def test_a_seeded_prefix_is_unchanged_where_the_original_worked(model_folder):
    def prefix(folder):
        config = transformers.AutoConfig.from_pretrained(str(folder), trust_remote_code=True, pre_seq_len=4)
        torch.manual_seed(0)
        return load(folder, config=config).transformer.prefix_encoder.embedding.weight

    assert torch.equal(prefix(model_folder("glm2")), prefix(model_folder("glm2", without=("mend-p-tuning",))))


def test_quantized_embeddings_and_head(model_folder):
    folder = model_folder("glm1")
    model, ids = load(folder).quantize(8, quantize_embeddings=True), prompt(folder)
    assert model.lm_head.weight is model.transformer.word_embeddings.weight
    assert model.lm_head.weight.dtype == torch.int8
    exact = logits(load(folder), ids)
    assert (logits(model, ids) - exact).norm() / exact.norm() < 0.1
    with saved(model) as copy:
        assert_close(logits(load(copy), ids), logits(model, ids), 1e-5)


@pytest.mark.skipif(not bitsandbytes_runs_on_cpu(), reason="this bitsandbytes needs a GPU")
def test_baichuan_checkpoint_with_list_quant_state(tmp_path):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed, floats = {}, weights("baichuan")
    for name, weight in floats.items():
        if "layers" in name and weight.dim() == 2:
            packed[f"{name}.data"], state = quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
            inner = [state.state2.absmax, state.state2.code, 256, False, torch.float32, None, None]
            packed[f"{name}.quant_state"] = [
                state.absmax,
                state.shape,
                state.dtype,
                64,
                [state.offset, inner],
                "nf4",
                state.code,
            ]
            floats[name] = dequantize_4bit(packed[f"{name}.data"], state)
        else:
            packed[name] = weight

    def result(name, state, without=()):
        folder = lay_out("baichuan", tmp_path / name)
        torch.save(state, folder / "pytorch_model.bin")
        if state is packed:
            edit(
                folder / "config.json",
                '"pad_token_id"',
                '"quantization_config": {"load_in_4bit": true}, "pad_token_id"',
            )
        return load(repair(folder, without)).train()(torch.arange(9)[None]).logits

    with pytest.raises(AttributeError, match="'list' object"):
        result("nf4_before", packed, without=("baichuan-with-bitsandbytes",))
    assert_close(result("nf4_after", packed), result("nf4_floats", floats))


def test_a_casting_norm_can_be_copied_and_pickled():
    norm, x = torch.nn.LayerNorm(4), torch.randn(2, 4).bfloat16()
    expected = norm(x.float()).bfloat16()
    cast_at_boundary(norm)
    for twin in (norm, copy.deepcopy(norm), pickle.loads(pickle.dumps(norm))):
        assert twin.casts_at_boundary
        assert torch.equal(twin(x), expected)


@pytest.mark.parametrize(
    ("reply", "value"),
    [(" tool_call(a=1, **{'b': None})\n", {"a": 1, "b": None}), ("{'a': (1, 2)}", {"a": (1, 2)}), ("tool_call()", {})],
)
def test_tool_calls(reply, value):
    assert read_tool_call(reply) == value


@pytest.mark.parametrize("reply", ["print(1)", "tool_call(1)", "tool_call(a=len(''))", "tool_call.__class__"])
def test_tool_calls_that_are_code(reply):
    with pytest.raises(ValueError, match="not run"):
        read_tool_call(reply)
