"""Write glm_doctor_fixes/libraries/recorded/, the history of the libraries' names and parameters.

    python tools/record_history.py FOLDER [LIBRARY...]

FOLDER/NAME/VERSION holds each release, as `pip install --no-deps --target` leaves it. Take the last of each minor
series. No release is imported. They are read as `check` reads the installed one, so the two cannot disagree.
"""

import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

from packaging.version import Version

from glm_doctor_fixes.libraries.definitions import DEFINES, LIBRARIES, STORED, Api
from glm_doctor_fixes.libraries.history import BASES, RECORDED
from glm_doctor_fixes.libraries.installed import Installed, exports_below

# Of these, only the module's own name is recorded.
INSIDE = re.compile(
    r"\.(?:models|pipelines|commands|cli|scripts|kernels|onnx|benchmark|agents|tools|sagemaker|test\w*|inference"
    r"|packaged_modules|exporters|quantizers|loss|experimental\.\w+|tuners\.(?!lora)\w+)\.|dummy|convert_|\btesting|__main__"
)
# TensorFlow, Flax, and what nobody imports.
LEFT_OUT = re.compile(r"(?:TF|Flax)(?!Auto)|(?:TF|FLAX)_|_|logger$|\w+_(?:ARCHIVE_MAP|ARCHIVE_LIST|DOCSTRING|DOC)$")
# Each model has a dozen classes. The main ones tell when it came.
ONE_OF_MANY = re.compile(
    r"(?!Auto|Peft|DataCollator|Glm)\w+(?:PreTrainedModel|(?:Image|Video)Processor\w*|FeatureExtractor|Backbone"
    r"|(?:Text|Vision|Audio|Encoder|Decoder)(?:Config|Model)\w*|For(?!CausalLM|ConditionalGeneration)[A-Z]\w+)"
)
# The classes of these modules are recorded by name alone.
NO_MEMBERS = re.compile(
    r"pipelines\.|\.inference|\.agents|\.tools|\.benchmark|_tf_|\.tf_|flax|keras|\.exporters|\.experimental"
    r"|tuners\.(?!lora)\w+\.model"
)
BARE_ANNOTATION = re.compile(r" *\w+:[^=]*")


def modules(api, folder, library):
    for file in sorted((folder / library).rglob("*.py")):
        name = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
        if not INSIDE.search(name) and api.module(name):
            yield name


def names_in(api, name):
    """What the module defines or, as a package, offers; and what else an import from it may find."""
    module, found = api.module(name), api.installed.find(name)
    own = {key for key, code in module.blocks.items() if DEFINES.search(code) or key[0].isupper() or found.folders}
    for folder in found.folders:
        own |= {path.stem for path in Path(folder).iterdir() if path.suffix == ".py" or path.is_dir()}
        own |= {key for key, homes in module.imports.items() if homes[0].startswith(LIBRARIES) and key != "*"}
        if name == "transformers" and api.installed.outline(name).gathers_exports:
            own.update(re.findall(r"\w+", b" ".join(exports_below(Path(folder, "models"))).decode()))
    return {key for key in own if not LEFT_OUT.match(key)}


def sure_members(cls):
    """What every instance has. A name that only some later call stores, as a setter does, is the subclass's own."""
    classes = [*filter(None, cls.lineage)]
    methods = ["__init__", "__post_init__"]
    found = {
        name
        for base in classes
        for name, code in base.blocks.items()
        if "dataclass" in base.decorators or not BARE_ANNOTATION.fullmatch(code)
    }
    for method in methods:
        code = "\n".join(base.blocks.get(method, "") for base in classes)
        found.update(STORED.findall(code))
        methods += {*re.findall(r"\bself\.(\w+)\b(?! =)", code)} - {*methods}  # which run as it is built
    return {name for name in found if not name.startswith("__")}


def snapshot(api, library, folder):
    """For each owner, the names that it surely has, and a test for those that it may have besides."""
    for name in modules(api, folder, library):
        yield name, names_in(api, name), lambda key, name=name: api.installed.has_name(name, key)
    exported = {name: found for name in sorted(names_in(api, library)) if (found := api.find(f"{library}.{name}"))}
    for name, found in exported.items():
        if NO_MEMBERS.search(found.module.name):
            continue
        callables = {f"{name}()": found}
        if found.is_class:
            members = sure_members(found)
            yield name, members, found.may_have
            callables |= {f"{name}.{key}()": found.method(key) for key in members if key[0] != "_"}
            callables[f"{name}.__call__()"] = found.method("__call__")
        for owner, function in callables.items():
            if function:
                keywords = {key for key in function.parameters.keywords if key[0] != "_"}
                yield owner, keywords, lambda key, f=function: f.parameters.is_open and f.mentions(key)


def bases_of(api, library):
    """The exported names of each exported class's bases, nearest first."""
    names = defaultdict(list)
    for other in dict.fromkeys((library, "transformers")):
        for name in sorted({*api.module(other).imports, *api.module(other).blocks}):
            if (found := api.find(f"{other}.{name}")) and found.is_class:
                names[found].append(name)
    for cls, own in names.items():
        if cls.module.name.startswith(library):
            yield from ((name, [base for found in cls.lineage[1:] for base in names.get(found, ())]) for name in own)


def record(library, root):
    folders = sorted((root / library).iterdir(), key=lambda folder: Version(folder.name))
    newest = max((root / "transformers").iterdir(), key=lambda folder: Version(folder.name))
    spans, lives, bases = defaultdict(dict), {}, {}
    for place, folder in enumerate(folders):
        api = Api(Installed((str(folder), str(newest))))  # trl's classes have their bases in transformers
        for owner, names, may_have in snapshot(api, library, folder):
            lives[owner] = (lives.get(owner, (place,))[0], place)
            known = spans[owner]
            lasting = [name for name, (_, last) in known.items() if name not in names and last == place - 1]
            for name in (*names, *filter(may_have, lasting)):
                known[name] = (known.get(name, (place,))[0], place)
        bases.update(bases_of(api, library))
        print(library, folder.name, file=sys.stderr)
    series = [".".join(folder.name.split(".")[:2]) for folder in folders]
    lines = [f"# Written by tools/record_history.py.\n{' '.join(folder.name for folder in folders)}"]
    rows = worth_keeping(library, spans, lives, bases, len(folders) - 1)
    for (owner, (first, last)), names in sorted(rows.items()):
        span = f"{series[first] if first else ''}-{series[last] if last < len(series) - 1 else ''}"
        lines += [f"{owner}\t{span}\t{line}" for line in textwrap.wrap(" ".join(sorted(names)), 400)]
    lines += [f"{name}\t{BASES}\t{' '.join(own)}" for name, own in sorted(bases.items()) if own and name in lives]
    (RECORDED / f"{library}.txt").write_text("\n".join([*lines, ""]))


def worth_keeping(library, spans, lives, bases, newest):
    """The names of each owner and span. To stay small, the record leaves out what no advice would need."""
    modules = {owner for owner in spans if owner.partition(".")[0] == library}
    gone = {name for module in modules for name, (_, last) in spans[module].items() if last < newest}
    rows = defaultdict(list)
    for owner, known in spans.items():
        start, end = lives[owner]
        cls = re.split(r"[.(]", owner)[0]
        above = [spans.get(base + owner.removeprefix(cls), {}) for base in bases.get(cls, ())]
        for name, (first, last) in known.items():
            if owner in modules:
                is_public = owner.count(".") < 2 or owner.endswith(".models")
                keep = name in gone or (is_public and not ONE_OF_MANY.fullmatch(name))
            else:
                inherited = {(max(table[name][0], start), min(table[name][1], end)) for table in above if name in table}
                # A name that moved to a base class did not come then: the subclass's own row overrules the base's.
                came = (first > start or inherited) and end == newest and not name.startswith("_")
                keep = (came or last < end) and (first, last) not in inherited
            if keep:
                rows[owner, (first, last)].append(name)
    return rows


if __name__ == "__main__":
    for library in sys.argv[2:] or LIBRARIES:
        record(library, Path(sys.argv[1]))
