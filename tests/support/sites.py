"""Small made-up libraries, installed as pip would leave them."""

import json
import os
import venv
import zipfile
from pathlib import Path

from .using import doctor

TORCH = {"torch/__init__.py": "", "torch/version.py": "__version__ = '2.1.2'\ncuda = None\n"}


def _files(name, version, files, requires):
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
    files = {
        f"{name}/__init__.py": "",
        **(files or {}),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files = {file: data if isinstance(data, bytes) else data.encode() for file, data in files.items()}
    record = "".join(f"{file},,{len(data)}\n" for file, data in files.items())
    return {**files, f"{info}/RECORD": f"{record}{info}/RECORD,,\n".encode()}


def install(site, name, version, files=None, requires=()):
    for file, data in _files(name, version, files, requires).items():
        (site / file).parent.mkdir(parents=True, exist_ok=True)
        (site / file).write_bytes(data)


def build_wheel(folder, name, version, files=None, requires=()):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for file, data in _files(name, version, files, requires).items():
            wheel.writestr(file, data)


class Venv:
    """A real virtual environment, with a torch and a transformers that do nothing. None leaves one out."""

    def __init__(self, folder, transformers="4.38.2", torch=TORCH):
        venv.create(folder, symlinks=os.name != "nt")
        self.python = next(
            path for name in ("bin/python", "Scripts/python.exe") if (path := Path(folder, name)).exists()
        )
        self.site = next(Path(folder).glob("[Ll]ib/**/site-packages"))
        if torch:
            install(self.site, "torch", "2.1.2", torch)
        if transformers:
            install(self.site, "transformers", transformers)

    def versions(self):
        return dict(path.stem.split("-") for path in self.site.glob("*.dist-info"))

    def doctor(self, *arguments):
        return doctor(*arguments, "--python", self.python)

    def findings(self, *arguments):
        report = json.loads(self.doctor("check", "--format", "json", *arguments).stdout)
        return {finding["id"]: finding for finding in report["findings"]}

    def severities(self, *arguments):
        return {id: finding["severity"] for id, finding in self.findings(*arguments).items()}


def isolated_venv(tmp_path, monkeypatch):
    """Also an empty working folder and home, and no PYTHONPATH."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    for name in ("HOME", "XDG_CONFIG_HOME", "APPDATA", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    return Venv(tmp_path / "my 环境")
