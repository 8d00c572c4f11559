"""A whole project as the target: what is walked, which models are found, and one undo for all of it."""

import json
import os

import pytest

from glm_doctor.diagnose import diagnose
from glm_doctor.facts import Facts
from glm_doctor.probes.target import tree
from glm_doctor.probes.target.probe import NoModelError, probe_targets
from glm_doctor.shell import shell_word
from glm_doctor_fixes.project import parts
from support.machines import machine
from support.models import lay_out, snapshot
from support.projects import write
from support.stand_ins import lay_out_libraries
from support.systems import CAN_LINK, WINDOWS, needs_links, not_on_windows
from support.using import doctor, doctor_json

# Its repair is the same on every stack.
FAULTY = "import torch, transformers\nwith torch.autocast('cpu'):\n    trainer.train()\n"
LOADS = (
    "from transformers import AutoModelForCausalLM as Auto\nAuto.from_pretrained({}, trust_remote_code=True)\n".format
)


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture
def examine(project, tmp_path):
    """The findings by id, on libraries that are the same for every stack."""
    libraries = lay_out_libraries(tmp_path / "site")

    def examine(files, *targets):
        write(project, files)
        facts = Facts(machine(), probe_targets([*map(str, targets), "."], libraries))
        return {found.id: found for found in diagnose(facts, "en").findings}

    return examine


def places(finding):
    return [evidence.partition(": ")[0] for evidence in finding.evidence]


def test_what_git_ignores_and_environments_are_passed_over(examine):
    read = ["a.py", "deep/down/b.py", "keep/tmp_1.py", "keep/out.py", "other/local.py", "名字 1/c.py"]
    passed_over = ["tmp_1.py", "out/a.py", "keep/local.py", "venv/a.py", "env/lib/a.py", ".tox/a.py", "x/out/a.py"]
    files = dict.fromkeys(read + passed_over, FAULTY) | {"venv/pyvenv.cfg": "", "env/conda-meta/a": ""}
    files |= {".gitignore": "\ufefftmp_*\r\n!\r\nout/\r\n[z-a]\r\n", "keep/.gitignore": "!tmp_1.py\n/local.py\n"}
    assert sorted(places(examine(files)["whole-loop-autocast"])) == sorted(f"{name}:2" for name in read)


def test_one_undo_takes_back_scripts_code_and_carried_models(project):
    write(project, {"a.py": FAULTY, "job/b.py": FAULTY, "job/broken.py": "def (", "job/deep.py": "x" + ".cuda()" * 900})
    lay_out("glm2", project / "models/glm")
    (lay_out("glm1", project / "copy") / "config.json").unlink()
    before = snapshot(project)
    findings = doctor_json("check")["findings"]
    ids = {finding["id"] for finding in findings}
    assert any(line.startswith("models/glm/modeling_chatglm.py:") for found in findings for line in found["evidence"])
    assert {"project-carries-model-code", "script-unreadable", "whole-loop-autocast"} <= ids
    done = doctor_json("fix", "--apply")
    assert not [finding for finding in done["findings"] if finding["repair"]]
    changed = {file["name"] for file in done["fixes"][0]["files"]}
    assert {"a.py", "job/b.py", "models/glm/modeling_chatglm.py", "copy/modeling_chatglm.py"} <= changed
    assert [path.parent for path in project.rglob(".glm-doctor")] == [project]
    assert (project / ".glm-doctor/.gitignore").read_text() == "*\n"
    assert not doctor_json("fix", "--apply")["fixes"][0]["files"]
    assert "repaired with its project" in doctor("undo", "job").output
    doctor("undo")
    assert snapshot(project) == before


@pytest.mark.parametrize(
    "files",
    [
        {"a.py": LOADS("'../glm'")},
        {"a.py": "import os\n" + LOADS("os.environ.get('MODEL', '../glm')")},
        {"src/a.py": LOADS("x"), "scripts/go.sh": "M=../glm\npython src/a.py --model_name_or_path $M"},
        pytest.param({"a.py": LOADS("x"), "conf/a.yaml": "model_name_or_path: link"}, marks=needs_links),
    ],
)
def test_a_model_outside_is_examined_and_never_edited(project, files):
    model = lay_out("glm2", project.parent / "glm")
    if CAN_LINK:
        (project / "link").symlink_to(model)
    write(project, files)
    before = snapshot(model)
    assert f"run `glm-doctor fix {shell_word(str(model))} --apply`" in doctor("fix", "--apply").output
    assert snapshot(model) == before


def test_a_damaged_model_does_not_end_the_check(examine):
    files = {"a.py": FAULTY, "glm/config.json": '{"model_type": ', "glm/model.safetensors": ""}
    assert {"whole-loop-autocast", "script-unreadable"} <= examine(files).keys()


@not_on_windows("named pipes in folders")
def test_links_and_their_loops(project):
    write(project, {"job/a.py": FAULTY})
    write(project.parent, {"far/b.py": FAULTY})
    for name, to in {"job/up": "..", "self": "self", "self.py": "self.py", "far": "../far", "c.py": "job/a.py"}.items():
        (project / name).symlink_to(to)
    os.mkfifo(project / "pipe.py")
    done = doctor_json("fix", "--apply")
    assert [file["name"] for file in done["fixes"][0]["files"]] == ["job/a.py"]
    assert [item["name"] for item in done["unread"]] == ["far/"]


@pytest.mark.parametrize(
    "name", ["../outside.py", pytest.param("link/a.py", marks=needs_links), ".git/hooks/a.py", "/a.py", "job//a.py"]
)
def test_a_journal_reaches_nothing_outside_the_project(project, name):
    write(project, {"job/a.py": FAULTY})
    if CAN_LINK:
        (project / "link").symlink_to(project.parent)
    doctor("fix", "--apply")
    record = project / ".glm-doctor/0001/applied.json"
    record.write_text(record.read_text().replace('"job/a.py"', json.dumps(name)))
    before = snapshot(project / "job"), sorted(project.parent.iterdir())
    assert "damaged" in doctor("undo").output
    assert (snapshot(project / "job"), sorted(project.parent.iterdir())) == before


@pytest.mark.parametrize("limit", ["MOST_ENTRIES", "MOST_FILES", "MOST_BYTES", "MOST_DEPTH"])
def test_a_tree_past_a_limit_is_refused(project, monkeypatch, limit):
    write(project, dict.fromkeys(["a.py", "a/b.py", "a/b/c/d.py"], FAULTY))
    monkeypatch.setattr(tree, limit, 2)
    refused = doctor("check", ".")
    assert (refused.exit_code, "too large" in refused.output) == (2, True)
    assert [item["kind"] for item in doctor_json("check")["unread"]] == ["too-large"]


def test_data_is_left_early_and_named(project, monkeypatch):
    monkeypatch.setattr(tree, "DATA_ENTRIES", 10)
    monkeypatch.setattr(tree, "MOST_ENTRIES", 60)
    write(project, {f"src/pictures/{kind}/{n}.png": "" for kind in range(20) for n in range(4)} | {"src/z/a.py": ""})
    found = tree.read_tree(project)
    assert ([*found.files], found.unread) == (["src/z/a.py"], [("data", "src/pictures/")])


def test_a_home_folder_is_not_one_project(project, monkeypatch):
    write(project, {"a.py": FAULTY, "other/b.py": FAULTY})
    monkeypatch.setenv("USERPROFILE" if WINDOWS else "HOME", str(project))
    done = doctor_json("fix", "--apply")
    assert [file["name"] for file in done["fixes"][0]["files"]] == ["a.py"]
    assert [item["name"] for item in done["unread"]] == ["other/"]


def test_requirements(examine):
    text = "-r more.txt\ntransformers==4.30.2  # old\npeft>=0.3\njieba\nodd; python_version < '3'\n./own\ncpm_kernels\n"
    found = examine({"a.py": FAULTY, "job/requirements.txt": text.encode("utf-16")})
    assert "`python -m pip install jieba`" in found["library-missing"].remedy
    assert [line.split()[0] for line in found["project-pins-other-releases"].evidence] == ["job/requirements.txt:2"]
    assert "project-pins-other-releases" not in examine({"job/requirements.txt": "peft==0.17.1"})


@pytest.mark.parametrize(("value", "is_needed"), [("zero.json", True), ("null", False)])
def test_deepspeed_in_the_arguments(examine, value, is_needed):
    found = examine({"job.yaml": f"output_dir: o\ndeepspeed: {value}"})
    assert ("library-missing" in found) == is_needed


@pytest.mark.parametrize(
    ("code", "needs_one"),
    [
        ("torch.cuda.set_device(0)", True),
        ("load(device_map=f'cuda:{n}')", True),
        ("load(device_map='cuda:{}'.format(n))", True),
        ("place = torch.device('cuda'); x.to(place)", True),
        ("if args.bits: x.cuda()", True),
        ("if args.use_gpu: x.cuda()", False),
        ("torch.cuda.empty_cache(); torch.device('cuda'); load(device_map='auto')", False),
        ("x.to('cuda' if torch.cuda.is_available() else 'cpu')", False),
    ],
)
def test_what_needs_a_gpu(examine, code, needs_one):
    assert ("script-needs-gpu" in examine({"a.py": f"import torch\n{code}"})) == needs_one


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.yaml", "target_modules: [q_proj, v_proj]  # x\n", 'target_modules: ["query_key_value"]  # x\n'),
        ("a.yaml", "target_modules:\n  - q_proj\n  - v_proj\nr: 8\n", 'target_modules:\n  - "query_key_value"\nr: 8\n'),
        ("a.json", '{"lora_target": "q_proj,v_proj"}', '{"lora_target": "query_key_value"}'),
        ("a.sh", "python a.py --lora_target q_proj v_proj --r 8", "python a.py --lora_target query_key_value --r 8"),
        ("a.yaml", "lora_target: all\ntarget_modules: .*_proj", "lora_target: all\ntarget_modules: .*_proj"),
    ],
)
def test_lora_targets_in_arguments(project, model_folder, name, before, after):
    write(project, {"a.py": LOADS("x").replace(", trust_remote_code=True", ""), f"conf/{name}": before})
    doctor("fix", model_folder("glm2"), ".", "--apply", "--unsafe")
    assert ((project / "conf" / name).read_text(), (project / "a.py").read_text()) == (after, LOADS("x"))


def test_each_folder_has_its_own_model(examine, monkeypatch):
    monkeypatch.setattr(parts, "BATCH_BYTES", 1)
    files = {f"{folder}/conf/a.yaml": "target_modules: [W_pack]" for folder in ("glm", "baichuan", "unknown")}
    files |= {"glm/a.py": LOADS("'THUDM/chatglm2-6b'"), "baichuan/a.py": LOADS("'baichuan-inc/Baichuan2-7B-Chat'")}
    files |= {"unknown/a.py": LOADS("'THUDM/chatglm2-6b'"), "unknown/b.py": LOADS("x")}
    assert places(examine(files)["target-modules-not-found"]) == ["glm/conf/a.yaml:1"]


def test_an_adapter_that_the_training_has_yet_to_write_is_no_fault(examine):
    files = {"infer.py": "import peft, transformers\npeft.PeftModel.from_pretrained(m, './out/')\n", "out/.keep": ""}
    assert "adapter-config-missing" in examine(files)
    assert "adapter-config-missing" not in examine({"README.md": "```\npython train.py --output_dir out\n```\n"})


def test_a_readme_alone_makes_no_project(project):
    write(project, {"README.md": "Use transformers.\n"})
    with pytest.raises(NoModelError):
        probe_targets(["."])


def test_an_old_name_is_an_error_for_a_llama_factory_that_is_not_installed(examine):
    job = "model_name_or_path: a/b\ntemplate: x\nfinetuning_type: lora\noutput_dir: o\noverwrite_output_dir: true\n"
    assert "trainer-api-changed" not in examine({"sft.yaml": job})
    found = examine({"sft.yaml": f"{job}evaluation_strategy: steps\n"})["trainer-api-changed"]
    assert (found.severity, places(found)) == ("error", ["sft.yaml:6"])


@pytest.mark.parametrize(
    ("code", "is_half"),
    [
        ("m = {}", True),
        ("m = {}.float()", False),
        ("m = {}.half()\nm = m.eval().to(torch.float32)", False),
        ("m = {}\nm.bfloat16()", False),
        ("m = {}\nm = m.half().cuda() if gpu else m.float()", False),
        ("m = {}.float().half()", True),
        ("m = {}\nm.prefix.float(); m(x).float()", True),
        ("m = {0}.float()\nteacher = {0}", True),
    ],
)
def test_a_model_that_the_script_casts_is_not_half_on_a_cpu(project, code, is_half):
    load = "transformers.AutoModel.from_pretrained('./glm')"
    config = '{"model_type": "llama", "torch_dtype": "float16"}'
    script = f"import torch, transformers\n{code.format(load)}\n"
    write(project, {"a.py": script, "glm/config.json": config, "glm/model.safetensors": ""})
    for targets in (["."], ["glm", "a.py"]):
        findings = diagnose(Facts(machine(), probe_targets(targets)), "en").findings
        assert ("half-on-cpu" in [found.id for found in findings]) == is_half


def test_a_script_heads_a_finding_that_it_shares_with_a_notebook(project):
    notebook = {"cells": [{"cell_type": "code", "source": FAULTY}]}
    write(project, {"a.ipynb": json.dumps(notebook), "b.py": FAULTY})
    assert "\nb.py" in doctor("check", ".").output
