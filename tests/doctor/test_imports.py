"""What importing us does to a process, and what a command need not import."""

import pytest
import torch

from glm_doctor_quant import quantize_model
from support.checkpoints import IDS, native_model
from support.models import lay_out
from support.using import logits, run_python


def test_importing_the_doctor_adds_no_hook_and_imports_no_library():
    run_python("""
        finders = list(sys.meta_path)
        import glm_doctor
        assert sys.meta_path == finders
        assert not {"torch", "transformers", "glm_doctor_quant"} & sys.modules.keys()
    """)


def test_importing_the_doctor_leaves_transformers_as_it_is():
    run_python("""
        import transformers.activations, transformers.configuration_utils, transformers.modeling_utils

        def state():
            modules = [module for name, module in sys.modules.items() if name.startswith("transformers.")]
            quantizers = getattr(sys.modules.get("transformers.quantizers.auto"), "AUTO_QUANTIZER_MAPPING", {})
            names = [[*vars(module)] for module in modules]
            config = dict(vars(transformers.PretrainedConfig))
            return list(sys.meta_path), [*transformers.activations.ACT2FN], [*quantizers], config, names

        state()
        before = state()
        import glm_doctor
        assert state() == before
        import glm_doctor_quant
        assert state() != before
    """)


@pytest.mark.parametrize("order", ["glm_doctor_quant, glm_doctor", "glm_doctor, glm_doctor_quant"])
def test_a_quantized_native_model_loads_whichever_is_imported_first(tmp_path, order):
    pytest.importorskip("transformers", minversion="4.38")
    model = quantize_model(native_model("llama", tmp_path / "floats"), 4)
    model.save_pretrained(tmp_path / "int4")
    torch.save((IDS, logits(model, IDS)), tmp_path / "expected.pt")
    code = f"""
        import {order}, torch, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained(Path(sys.argv[1], "int4"))
        ids, expected = torch.load(Path(sys.argv[1], "expected.pt"))
        assert any(isinstance(module, glm_doctor_quant.QuantizedLinear) for module in model.modules())
        torch.testing.assert_close(model(input_ids=ids).logits.float(), expected)
    """
    run_python(code, tmp_path)


@pytest.mark.parametrize("format", ["text", "json"])
def test_check_imports_neither_the_log_reader_nor_other_kinds_of_report(tmp_path, format):
    code = """
        from glm_doctor.cli import main
        try:
            main(["check", *sys.argv[1:]])
        except SystemExit as end:
            assert end.code in (0, 1)
        unused = {f"glm_doctor.{name}" for name in ("logs", "report.markdown", "report.pasting", "report.diff")}
        assert not unused & sys.modules.keys(), unused & sys.modules.keys()
    """
    run_python(code, lay_out("glm2", tmp_path / "model"), "--format", format)
