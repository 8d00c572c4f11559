"""The five failures that the project starts from: each fails on the real libraries, and is right after its repair."""

import runpy
import sys
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy, layer_norm

import glm_doctor
from support import scripts
from support.models import lay_out, pack_by_the_book, reference_logits, repair, weights
from support.using import (
    add_lora,
    assert_close,
    doctor,
    found,
    installed,
    load,
    load_as_saved,
    logits,
    prompt,
    randomise_lora,
    run_python,
    train,
)

OWN_LAYERS = ("own-quantization",)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_case_1_lora_on_an_int4_checkpoint(model_folder, tmp_path):
    broken = model_folder("glm2-int4", without=OWN_LAYERS)
    message = "Only Tensors of floating point" if installed("accelerate", "<0.27") else "is not supported"
    with pytest.raises((RuntimeError, ValueError), match=message):
        add_lora(load(broken, device_map="auto"))
    assert {"integer-tensor-requires-grad", "cpm-kernels-not-loaded", "target-module-unsupported"} <= found(
        broken
    ).keys()

    folder = lay_out("glm2-int4", tmp_path / "case1")
    assert doctor("fix", folder, "--apply").exit_code == 0
    ids, model = prompt(folder), add_lora(load(folder, device_map={"": "cpu"} if torch.cuda.is_available() else "auto"))
    losses = train(model, ids, steps=20)
    assert losses[0] == pytest.approx(
        cross_entropy(reference_logits(weights("glm2", 4), ids[0], 4)[:-1], ids[0, 1:]).item(), abs=1e-4
    )
    assert losses[-1] < losses[0] / 2
    model.save_pretrained(tmp_path / "adapter")
    assert_close(
        logits(peft.PeftModel.from_pretrained(load(folder), str(tmp_path / "adapter")), ids), logits(model, ids), 1e-5
    )


def test_case_2_the_merge_script(model_folder, tmp_path, monkeypatch):
    folder, script = model_folder("glm2"), tmp_path / "merge.py"
    adapted = randomise_lora(add_lora(load(folder)))
    adapted.save_pretrained(tmp_path / "adapter")
    script.write_text(scripts.MERGE, encoding="utf-8")
    monkeypatch.chdir(tmp_path)  # peft 0.22 writes offloaded weights below the working folder

    def run(out):
        monkeypatch.setattr(sys, "argv", ["merge.py", str(folder), str(tmp_path / "adapter"), str(tmp_path / out)])
        runpy.run_path(str(script))
        return logits(load(tmp_path / out), prompt(folder))

    if installed("peft", "<0.21"):  # which merges offloaded layers, and then the repaired `quantize` reads them
        message = "We need an `offload_dir`" if installed("peft", "<0.8") else None
        with pytest.raises((ValueError, KeyError), match=message):
            run("case2_before")
    assert found(script) == {"offload-dir-required": "warning"}
    assert doctor("fix", script, "--apply").exit_code == 0
    assert_close(run("case2_after"), logits(adapted.merge_and_unload().quantize(8), prompt(folder)), 1e-5)


def test_case_2_quantizing_offloaded_weights(model_folder, tmp_path):
    def offloaded(folder):
        places = {"transformer.embedding": "cpu", "transformer.layers": "disk", "transformer.output_layer": "disk"}
        return load_as_saved(folder, device_map=places, offload_folder=str(tmp_path / folder.name))

    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(NotImplementedError, match="Cannot copy out of meta tensor"),
    ):
        patch.setattr(torch.cuda, "current_device", lambda: "cpu")  # the card that the weights are moved to
        offloaded(model_folder("glm2", without=OWN_LAYERS)).quantize(4)

    folder = model_folder("glm2")
    model, ids = offloaded(folder), prompt(folder)
    assert [finding.id for finding in glm_doctor.preflight(model, repair=False).findings] == ["meta-tensor-copy"]
    model.quantize(4).save_pretrained(tmp_path / "case2_int4")
    for result in (model, load(tmp_path / "case2_int4")):
        assert_close(logits(result, ids)[0], reference_logits(weights("glm2", 4), ids[0], 4), 1e-4)


def test_case_2_a_folder_of_code_alone(model_folder, tmp_path):
    """The script copies such a folder over its output."""
    code, out = lay_out("glm2", tmp_path / "remote_scripts"), tmp_path / "case2_copied"
    for path in code.iterdir():
        if path.suffix != ".py":
            path.unlink()
    assert doctor("fix", code, "--apply").exit_code == 0
    load(model_folder("glm2")).quantize(4).save_pretrained(out)
    for path in code.glob("*.py"):
        (out / path.name).write_bytes(path.read_bytes())
    ids = prompt(model_folder("glm2"))
    assert_close(logits(load(out), ids)[0], reference_logits(weights("glm2", 4), ids[0], 4), 1e-4)


def test_case_3_moving_bitsandbytes_layers_to_meta(tmp_path):
    (tmp_path / "serve.py").write_text(scripts.META_MOVE)
    assert found(tmp_path / "serve.py")["params4bit-rewrapped"] == "error"
    done = run_python("""
        import bitsandbytes as bnb, pytest, torch, glm_doctor
        from support.using import bitsandbytes_runs_on_cpu

        def layers():
            torch.manual_seed(0)
            four = bnb.nn.Linear4bit(64, 64, compress_statistics=False, quant_type="nf4")
            if bitsandbytes_runs_on_cpu():
                four.to("cpu")
            elif hasattr(bnb.functional, "QuantState"):
                four.weight.quant_state = bnb.functional.QuantState(torch.ones(64), (64, 64), torch.ones(16), 64, "nf4", torch.half)
            else:
                four.weight.quant_state = [torch.ones(64), (64, 64), torch.half, 64, None, "nf4"]
            return torch.nn.Sequential(four, bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False))

        for layer in layers():
            with pytest.raises(RuntimeError, match="requires that detach"):
                layer.to("meta")
        before = layers().half().state_dict()

        glm_doctor.preflight()
        model = layers()
        state, shape = model[0].weight.quant_state, model[0].weight.shape
        model.to("meta")
        assert [type(layer.weight).__name__ for layer in model] == ["Params4bit", "Int8Params"]
        assert all(parameter.is_meta for parameter in model.parameters())
        assert state is not None and model[0].weight.quant_state is state
        assert (model[0].weight.shape, model[0].weight.quant_type) == (shape, "nf4")
        after = layers().half().state_dict()
        assert all(type(after[name]) is type(value) and torch.equal(after[name], value) for name, value in before.items())
    """)
    assert done.stderr.count("[params4bit-rewrapped]") == 1
    assert "unquantized checkpoint" in done.stderr


class StrictLayerNorm(torch.overrides.TorchFunctionMode):
    """Stands in for CUDA, which rejects a mix that a CPU accepts."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is layer_norm and kwargs["weight"].dtype != args[0].dtype:
            raise RuntimeError("expected scalar type Half but found Float")
        return function(*args, **(kwargs or {}))


def with_upcast_norms(folder):
    model = add_lora(load(folder).bfloat16())
    for name, parameter in model.named_parameters():
        if "layernorm" in name or "lora_" in name:
            parameter.data = parameter.data.float()
    return model


@pytest.mark.parametrize("landing", ["fix", "preflight"])
def test_case_4_upcast_norms(model_folder, monkeypatch, landing):
    monkeypatch.setattr("glm_doctor.guard._repairs_installed", True)  # keep this process's libraries as they are
    broken, ids = model_folder("glm1", without=("cast-at-norms",)), prompt(model_folder("glm1"))
    model, args = with_upcast_norms(broken), SimpleNamespace(fp16=False, bf16=False)
    assert found(broken) == {"half-float-mismatch": "warning"}
    with StrictLayerNorm(), pytest.raises(RuntimeError, match="expected scalar type Half"):
        train(model, ids)
    with pytest.raises(glm_doctor.PreflightError, match="half-float-mismatch"):
        glm_doctor.preflight(model, args=args, repair=False)

    if landing == "fix":
        model = with_upcast_norms(model_folder("glm1"))
    mended = [finding.id for finding in glm_doctor.preflight(model, args=args).findings if finding.repaired]
    assert mended == ["half-float-mismatch"] * (landing == "preflight")
    with StrictLayerNorm():
        losses = train(model, ids, steps=20)
    assert losses[0] == pytest.approx(train(load(broken), ids, steps=1)[0], abs=0.05)
    assert losses[-1] < losses[0] - 1
    assert all(
        p.dtype == torch.float32 for name, p in model.named_parameters() if p.requires_grad or "layernorm" in name
    )


def test_case_4_the_harmful_wrapper_in_scripts(model_folder, tmp_path):
    folder = model_folder("glm2")
    ids, trainer_script, loop_script = prompt(folder), tmp_path / "trainer.py", tmp_path / "loop.py"
    trainer_script.write_text(scripts.AUTOCAST_TRAINER, encoding="utf-8")
    loop_script.write_text(scripts.AUTOCAST_LOOP)

    def falls_with_trainer():
        args = transformers.TrainingArguments(
            str(tmp_path), max_steps=30, learning_rate=1e-2, logging_steps=1, report_to=[], save_strategy="no"
        )
        trainer = transformers.Trainer(
            add_lora(load(folder)), args, train_dataset=[{"input_ids": ids[0], "labels": ids[0]}]
        )
        runpy.run_path(str(trainer_script), {"trainer": trainer})
        return trainer.state.log_history[0]["loss"] - trainer.state.log_history[-2]["loss"]

    def falls_in_loop():
        model, losses = add_lora(load(folder)), []
        runpy.run_path(
            str(loop_script),
            {"model": model, "ids": ids, "losses": losses, "optimizer": torch.optim.Adam(model.parameters(), 1e-2)},
        )
        return losses[0] - losses[-1]

    for script, falls in ((trainer_script, falls_with_trainer), (loop_script, falls_in_loop)):
        assert falls() == 0
        assert found(script) == {"whole-loop-autocast": "error"}
        assert doctor("fix", script, "--apply").exit_code == 0
        assert falls() > 1


def test_case_4_the_harmful_wrapper_at_run_time(model_folder):
    code = """
        import glm_doctor
        glm_doctor.preflight()
        import torch
        from support.using import add_lora, load, prompt, train
        folder, autocast = Path(sys.argv[1]), lambda: torch.autocast("cpu", torch.bfloat16)

        def losses(whole_loop):
            torch.manual_seed(0)
            model, ids = add_lora(load(folder)), prompt(folder)
            optimizer, seen = torch.optim.Adam(model.parameters(), 1e-2), []

            def step():
                seen.append(model(input_ids=ids, labels=ids).loss)
                optimizer.zero_grad(), seen[-1].backward(), optimizer.step()

            steps = lambda each: [each() for _ in range(10)]
            autocast()(steps)(step) if whole_loop else steps(autocast()(step))
            return [loss.item() for loss in seen]

        healthy = losses(whole_loop=False)
        print("healthy run over", file=sys.stderr)
        assert losses(whole_loop=True) == healthy and healthy[-1] < healthy[0] - 1
    """
    healthy, harmful = run_python(code, model_folder("glm2")).stderr.split("healthy run over")
    assert (healthy.count("whole-loop-autocast"), harmful.count("whole-loop-autocast")) == (0, 1)


@pytest.mark.parametrize("name", ["glm2", "glm2-asserting"])
def test_case_5_quantizing_where_the_weights_are(model_folder, tmp_path, name):
    broken = model_folder(name, without=OWN_LAYERS)
    if name == "glm2-asserting" or not torch.cuda.is_available():
        with pytest.raises((AssertionError, RuntimeError), match=r"CUDA|NVIDIA"):
            load(broken).quantize(4)
    assert found(broken)["quantize-weights-not-on-cuda"] == "warning"

    folder = repair(lay_out(name, tmp_path / name.replace("-", "_")))
    model, ids = load(folder).quantize(4), prompt(folder)
    layer = model.transformer.layers[1].dense_4h_to_h
    expected = pack_by_the_book(weights("glm2")["transformer.layers.1.dense_4h_to_h.weight"], 4)
    assert all(map(torch.equal, (layer.weight, layer.weight_scale), expected))
    assert_close(logits(model, ids)[0], reference_logits(weights("glm2", 4), ids[0], 4), 1e-4)
    assert {parameter.device.type for parameter in load(folder).to("meta").quantize(4).parameters()} == {"meta"}
