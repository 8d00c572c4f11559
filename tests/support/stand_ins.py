"""Stand-ins for the libraries: source for the finders to read, and objects that record what a script means."""

import builtins
import os
import re
from contextlib import contextmanager
from types import SimpleNamespace

from .sites import install

# As much of transformers 5 as the finders look at.
TRANSFORMERS = {
    "transformers/__init__.py": """\
from .trainer import Trainer
from .training_args import TrainingArguments
AutoModel = BitsAndBytesConfig = set_seed = None
""",
    "transformers/training_args.py": """\
@dataclass
class TrainingArguments:
    output_dir: str
    seed: int
    eval_strategy: str
    use_cpu: bool
    warmup_steps: float
    train_sampling_strategy: str
    per_device_train_batch_size: int
""",
    "transformers/trainer.py": """\
class Trainer:
    def __init__(self, model=None, args=None, processing_class=None):
        self.processing_class = processing_class
    def train(self):
        pass
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        pass
    def log(self, logs, start_time=None):
        pass
""",
    "transformers/trainer_callback.py": "def call_event(self): event(processing_class=self.processing_class)\n",
    "transformers/modeling_utils.py": """\
class PreTrainedModel:
    def cuda(self):
        raise ValueError("Calling `cuda()` is not supported for `8-bit` quantized models.")
    def to(self):
        raise ValueError("`.to` is not supported for `8-bit` bitsandbytes models.")
    def half(self):
        raise ValueError("`.half()` is not supported for quantized model.")
    def from_pretrained(cls, path, **kwargs):
        kwargs.pop("dtype"), kwargs.pop("attn_implementation")
""",
}


def lay_out_libraries(site):
    install(site, "transformers", "5.0.0", TRANSFORMERS)
    install(site, "peft", "0.18.0", {"peft/__init__.py": "PeftModel = prepare_model_for_kbit_training = None\n"})
    return (str(site),)


def record(code, takes_old_names, **flags):
    """What the script does, in terms that are the same for old names and new."""
    events, models, environ = [], [], {}

    def old(options, name, default=None):
        if name in options and not takes_old_names:
            raise TypeError(name)
        return options.pop(name, default)

    def either(options, old_name, new_name, default=None):
        if old_name in options and new_name in options:
            raise TypeError("both names")
        return old(options, old_name, options.pop(new_name, default))

    def config(load_in_4bit=False, load_in_8bit=False, **options):
        return (8 if load_in_8bit else 4 if load_in_4bit else 0), sorted(options.items())

    class Model:
        def __init__(self, path, quantization_config=None, **options):
            switches = {name: old(options, name) for name in [*options] if name.startswith(("load_in", "bnb_"))}
            self.bits, self.options = quantization_config or config(**switches)
            self.options = self.options if self.bits else []
            self.dtype = options.pop("torch_dtype", "stored")
            place = options.pop("device_map", "cuda" if self.bits else "cpu")
            self.device = place[""] if isinstance(place, dict) else place
            self.token = either(options, "use_auth_token", "token")
            self.flash = bool(either(options, "use_flash_attention_2", "attn_implementation"))
            self.rest = path, sorted(options.items())
            models.append(self)
            events.append("load")

        def to(self, place):
            is_dtype = "float" in place
            if not takes_old_names and (self.bits == 8 or (self.bits and is_dtype)):
                raise ValueError("not supported")
            setattr(self, "dtype" if is_dtype else "device", place)
            return self

        half, float, cuda = (lambda m: m.to("float16")), (lambda m: m.to("float32")), (lambda m: m.to("cuda"))
        eval = merge_and_unload = lambda self: self

        def save_pretrained(self, path):
            events.append(("saved", self.bits, self.dtype))

        def __call__(self):
            events.append(("ran", repr(self)))

        def __repr__(self):
            return repr(vars(self))

    class Renamed:
        __slots__ = ()
        names = {}

        def __getattr__(self, name):
            return self.__dict__[self.names[name]] if takes_old_names and name in self.names else self.no_such(name)

        def __setattr__(self, name, value):
            self.__dict__[self.names.get(name, name) if takes_old_names else name] = value

        def no_such(self, name):
            raise AttributeError(name)

        def __repr__(self):
            return repr({name: value for name, value in vars(self).items() if name != "model_accepts_loss_kwargs"})

    class TrainingArguments(Renamed):
        names = {"evaluation_strategy": "eval_strategy", "no_cuda": "use_cpu"}

        def __init__(self, output_dir, **options):
            self.eval_strategy = either(options, "evaluation_strategy", "eval_strategy")
            self.use_cpu = either(options, "no_cuda", "use_cpu")
            ratio, steps = old(options, "warmup_ratio") or 0, options.pop("warmup_steps", 0)
            self.warm = steps if steps >= 1 else (steps or ratio) * 100
            self.batch = old(options, "per_gpu_train_batch_size") or options.pop("per_device_train_batch_size", 8)
            self.grouped = bool(old(options, "group_by_length", options.pop("train_sampling_strategy", "") == "group_by_length"))  # fmt: skip
            self.logs = old(options, "logging_dir", environ.get("TENSORBOARD_LOGGING_DIR"))
            old(options, "overwrite_output_dir")
            events.append((repr(self), options))

    class Trainer(Renamed):
        names = {"tokenizer": "processing_class"}

        def __init__(self, model=None, **options):
            self.processing_class = either(options, "tokenizer", "processing_class")
            events.append((repr(self), options))

        def train(self):
            counts = {} if takes_old_names else {"num_items_in_batch": 7}
            events.append((self.compute_loss(1, 2, **counts), self.log({}, *counts.values())))

        def compute_loss(self, model, inputs, num_items_in_batch=None): ...

        def log(self, logs, start_time=None): ...

    def adamw(default_eps, default_decay):
        def make(params, lr=1e-3, betas=None, eps=default_eps, weight_decay=default_decay):
            events.append(([*params], lr, eps, weight_decay))

        return make

    @contextmanager
    def autocast(device, enabled=True, cache_enabled=True):
        events.append(("autocast", device, enabled))
        yield
        events.append("left autocast")

    def note(value):
        events.append(re.sub(" at 0x\\w+", "", repr(value)))
        return value

    optim = SimpleNamespace(AdamW=adamw(1e-8, 0.01))
    modules = {
        "os": SimpleNamespace(environ=environ, path=os.path),
        "torch": SimpleNamespace(optim=optim, autocast=autocast, **{n: n for n in ("float16", "float32", "bfloat16")}),
        "torch.optim": optim,
        "peft": SimpleNamespace(PeftModel=SimpleNamespace(from_pretrained=lambda model, path: model)),
        "transformers": SimpleNamespace(
            AutoModel=SimpleNamespace(from_pretrained=Model),
            BitsAndBytesConfig=config,
            Trainer=Trainer,
            TrainingArguments=TrainingArguments,
            set_seed=note,
            **({"AdamW": adamw(1e-6, 0.0)} if takes_old_names else {}),
        ),
    }

    def stand_in(name, *arguments):
        return modules[name] if name in modules else __import__(name, *arguments)

    names = {"__builtins__": {**vars(builtins), "__import__": stand_in}, "__name__": "__main__", "note": note, **flags}
    try:
        exec(code, names)
    except Exception as error:
        events.append(error)
    return [*events, names.get("__doc__"), *map(repr, models)]
