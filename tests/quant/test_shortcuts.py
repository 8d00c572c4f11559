"""Generation with shortcuts against generation without, and the changes to a model that must turn one off."""

import copy
import gc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

from glm_doctor.checkpoints import quantize
from glm_doctor_quant import quantize_model
from glm_doctor_quant.fast import shortcuts_for, take_shortcuts
from support.checkpoints import native_model
from support.models import REAL
from support.using import installed, load, prompt

pytest.importorskip("numba")
from glm_doctor_quant.kernels.cpu import attention, rowwise
from glm_doctor_quant.shortcuts import head, v1

WIDTH, HEADS, GROUPS, SIZE, INNER, VOCABULARY = 256, 8, 2, 32, 256, 4096
IDS = torch.arange(3, 3 + 2 * 40).view(2, 40)  # more than one run of the attention kernel
PADDING = torch.arange(40) < torch.tensor([[0], [35]])


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(WIDTH) + 0.5), 1e-5

    def forward(self, x):
        return (self.weight * x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class RotaryEmbedding(nn.Module):
    calls = 0

    def forward(self, max_seq_len, offset=0):
        self.calls += 1
        angles = torch.outer(torch.arange(max_seq_len), 0.5 ** torch.arange(SIZE // 4))
        return torch.stack([angles.cos(), angles.sin()], -1)


class Core(nn.Module):
    window = 1000

    def forward(self, queries, keys, values, blocked):
        keys, values = (part.repeat_interleave(HEADS // GROUPS, 1)[:, :, -self.window :] for part in (keys, values))
        scores = queries.float() @ keys.float().transpose(2, 3) / SIZE**0.5
        scores = scores if blocked is None else scores.masked_fill(blocked[..., -self.window :], -1e9)
        return (scores.softmax(-1) @ values.float()).to(queries.dtype).transpose(1, 2).flatten(2)


class Attention(nn.Module):
    """With ChatGLM2's arguments. Its tensors have the tokens first, as there, or the batch, as in GLM-4."""

    def __init__(self, tokens_first):
        super().__init__()
        self.mix, self.core, self.out = nn.Linear(WIDTH, (HEADS + 2 * GROUPS) * SIZE), Core(), nn.Linear(WIDTH, WIDTH)
        self.tokens_first = tokens_first

    def forward(self, hidden_states, attention_mask, rotary_pos_emb, kv_cache=None, use_cache=True):
        mixed, turns = self.mix(hidden_states).unflatten(-1, (-1, SIZE)), rotary_pos_emb[:, :, None]
        turning, values = mixed.split([HEADS + GROUPS, GROUPS], 2)
        even, odd, cos, sin = turning[..., : SIZE // 2 : 2], turning[..., 1 : SIZE // 2 : 2], *turns.unbind(-1)
        turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(3)
        parts = [*torch.cat([turned, turning[..., SIZE // 2 :]], -1).split([HEADS, GROUPS], 2), values]
        queries, *cache = parts if self.tokens_first else [part.transpose(1, 2) for part in parts]
        if kv_cache is not None:
            cache = [torch.cat(pair, 0 if self.tokens_first else 2) for pair in zip(kv_cache, cache)]
        if not self.tokens_first:
            return self.out(self.core(queries, *cache, attention_mask)), tuple(cache)
        context = self.core(*(part.permute(1, 2, 0, 3) for part in (queries, *cache)), attention_mask)
        return self.out(context.transpose(0, 1)), tuple(cache)


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.activation, self.down = nn.Linear(WIDTH, 2 * INNER), nn.SiLU(), nn.Linear(INNER, WIDTH)

    def forward(self, x):
        gates, values = self.up(x).chunk(2, -1)
        return self.down(self.activation(gates.float()).to(x.dtype) * values)


class Model(nn.Module):
    def __init__(self, tokens_first):
        super().__init__()
        self.embedding, self.rotary, self.norm = nn.Embedding(VOCABULARY, WIDTH), RotaryEmbedding(), RMSNorm()
        self.attention, self.mlp = Attention(tokens_first), MLP()
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.attention.mix.weight.data *= 4  # so that it matters which token is attended to

    def forward(self, ids, blocked, cache, start):
        x = self.embedding(ids)
        turns = self.rotary(1000)[start : start + ids.shape[1]].expand(len(ids), -1, -1, -1).to(x.dtype)
        if self.attention.tokens_first:
            x, turns = x.transpose(0, 1), turns.transpose(0, 1)
        x, cache = self.attention(self.norm(x.contiguous()), blocked, turns.contiguous(), kv_cache=cache)
        x = self.mlp(x)
        return self.lm_head((x[-1] if self.attention.tokens_first else x[:, -1]).contiguous()), cache

    @torch.no_grad()
    def generate(self, ids=IDS, padding=None, steps=3, **options):
        """The scores of each step. The next token is always 7, so that two runs cannot part ways."""
        blocked = torch.ones(len(ids), 1, *ids.shape[1:] * 2, dtype=torch.bool).triu(1)
        blocked = blocked if padding is None else blocked | padding[:, None, None]
        scores, cache = self(ids, blocked, None, 0)
        found = [scores]
        for start in range(ids.shape[1], ids.shape[1] + steps):
            blocked = None if padding is None else nn.functional.pad(blocked[:, :, -1:], (0, 1))
            scores, cache = self(torch.full((len(ids), 1), 7), blocked, cache, start)
            found.append(scores)
        return torch.stack(found).float()


def build(tokens_first=True, dtype=torch.float32):
    torch.manual_seed(0)
    model = quantize_model(Model(tokens_first), 4, group_size=32, skip=["lm_head"]).to(dtype).eval()
    take_shortcuts(model)
    return model


def without_shortcuts(model, *args, **options):
    model.takes_shortcuts = False
    found = model.generate(*args, **options)
    model.takes_shortcuts = True
    return found


def assert_same(model, *args, tolerance=1e-4, **options):
    expected = without_shortcuts(model, *args, **options)
    assert (model.generate(*args, **options) - expected).norm() <= tolerance * expected.norm()


@pytest.fixture
def calls(monkeypatch):
    """How often each kernel ran, its check included."""
    counts = Counter()

    def count(kind):
        run = kind.__call__
        monkeypatch.setattr(kind, "__call__", lambda *args: counts.update([kind.__name__]) or run(*args))

    for kind in attention.Attention, rowwise.Norm, rowwise.Gate:
        count(kind)
    return counts


@pytest.fixture
def screening(monkeypatch):
    monkeypatch.setattr(head, "FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(head, "EXACT_TOKENS", 64)


@pytest.mark.parametrize(
    ("tokens_first", "dtype", "tolerance"),
    [(True, torch.float32, 1e-4), (False, torch.float32, 1e-4), (True, torch.bfloat16, 0.05)],
)
def test_the_scores_are_those_of_the_models_own_code(calls, tokens_first, dtype, tolerance):
    model = build(tokens_first, dtype)
    for ids, padding in (IDS, None), (IDS, PADDING), (IDS[:1], None), (IDS[:, :2], None), (IDS[:1, :1], None):
        calls.clear()
        model.rotary.calls = 0
        assert_same(model, ids, padding, tolerance=tolerance)
        assert calls["Attention"] >= 1 + 3 and calls["Norm"] == calls["Gate"] == 1 + 4
        assert model.rotary.calls == 4 + 1


def test_changed_code_runs_as_it_is(calls, monkeypatch):
    model, own = build(), RMSNorm.forward
    model.generate()
    model.mlp.activation, model.attention.core.window = nn.GELU().eval(), 8
    monkeypatch.setattr(RMSNorm, "forward", lambda self, x: own(self, x) + 0.01)
    calls.clear()
    assert_same(model)
    assert calls == {"Attention": 1, "Norm": 1, "Gate": 1}


def test_code_that_differs_only_on_long_texts_is_noticed(monkeypatch):
    monkeypatch.setattr("glm_doctor_quant.shortcuts.attention.SHORT_CACHE", 1)
    model = build()
    model.attention.core.window = 8
    assert_same(model, IDS[:, :5], steps=8)


def test_hooks_see_what_they_saw_before():
    model, seen = build(), Counter()
    for name, module in model.named_modules():
        module.register_forward_hook(lambda *_, name=name: seen.update([name]))
    model.attention.mix.register_forward_hook(lambda _, inputs, output: output * 2)
    assert_same(model)
    assert len(seen) == len([*model.modules()]) and set(seen.values()) == {2 * 4}


def test_training_autocast_and_patched_modules_get_none(calls):
    model = build()
    with torch.autocast("cpu", torch.bfloat16):
        model.generate()
    model.train().generate()
    with shortcuts_for(model.eval(), {}):
        model(IDS, None, None, 0)[0].sum().backward()
    assert model.embedding.weight.grad.any()
    model.norm.forward = patched = model.norm.forward
    model.generate()
    assert model.norm.forward is patched and not calls


def test_nothing_stays_on_the_model(screening):
    model = build()
    state = torch.get_rng_state()
    model.generate()
    with pytest.raises(IndexError):
        model.generate(IDS + VOCABULARY)
    assert torch.equal(state, torch.get_rng_state())
    assert not any("forward" in vars(module) for module in model.modules()) and not v1._users
    gc.collect()
    gone = weakref.ref(model.lm_head.weight)
    del model
    assert gone() is None


def test_threads_share_a_model(screening):
    model = build()
    expected = model.generate()
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(found, expected) for found in pool.map(lambda _: model.generate(), range(12)))
    assert not any("forward" in vars(module) for module in model.modules())


def assert_best_tokens_are_exact(model):
    exact, found = without_shortcuts(model), model.generate()
    best = exact.topk(16).indices
    torch.testing.assert_close(found.gather(-1, best), exact.gather(-1, best), rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(found[0], exact[0], rtol=1e-3, atol=1e-4)
    assert 0.01 < (found - exact)[1:].norm() / exact[1:].norm() < 0.12


def test_the_screen_follows_the_output_layer(screening):
    model = build()
    assert_best_tokens_are_exact(model)
    codes = head._screens[model.lm_head].codes
    model.generate()
    assert head._screens[model.lm_head].codes is codes
    worst = without_shortcuts(model)[1, 0].argmin()
    model.lm_head.weight.data[worst] *= -2
    assert_best_tokens_are_exact(model)
    assert model.generate()[1, 0].argmax() == worst


def test_a_screen_that_errs_too_much_is_given_up(screening, monkeypatch):
    model, tries, rescore = build(), [], head._rescore
    monkeypatch.setattr(head, "_rescore", lambda *args: tries.append(1) or rescore(*args))
    model.lm_head.weight.data[:, ::32] = torch.randn(WIDTH // 32) * 10  # what all rows share hides what they do not
    assert_same(model, IDS[:1], steps=8)
    assert len(tries) == head.PATIENCE


def test_scores_that_are_asked_for_are_exact(screening):
    assert_same(build(), output_scores=True)
    assert_same(
        build(), generation_config=transformers.GenerationConfig(return_dict_in_generate=True, output_scores=True)
    )


def test_an_output_layer_that_is_more_than_a_product_is_not_screened(screening):
    model = build()
    model.lm_head.bias = nn.Parameter(torch.randn(VOCABULARY))
    assert_same(model)


@pytest.mark.skipif(not installed("transformers", ">=4.46"), reason="no native GLM")
@pytest.mark.parametrize("group_size", [32, 0])
def test_a_native_model_takes_them_unless_an_earlier_release_could_have_written_it(tmp_path, calls, group_size):
    native_model("glm", tmp_path / "floats", hidden_size=WIDTH, intermediate_size=INNER)
    out = quantize(tmp_path / "floats", tmp_path / "out", group_size=group_size).out
    model, floats = (transformers.AutoModelForCausalLM.from_pretrained(path) for path in (out, tmp_path / "floats"))
    floats.generate(IDS % 30, max_new_tokens=2)
    assert not calls
    assert torch.equal(
        model.generate(IDS % 30, max_new_tokens=6), without_shortcuts(copy.deepcopy(model), IDS % 30, max_new_tokens=6)
    )
    assert set(calls) == ({"Norm", "Gate"} if group_size else set())


@pytest.mark.parametrize("name", ["glm2-int4", *(name for name in REAL if name.endswith("2-6b-int4"))])
def test_a_repaired_model_takes_them_in_generate_and_in_a_stream(model_folder, monkeypatch, calls, name):
    monkeypatch.setattr(v1, "FEWEST_WEIGHTS", 0)
    model, ids = load(model_folder(name)), prompt(model_folder(name))[:1]
    settings = {"max_length": ids.shape[1] + 5, "do_sample": False}
    expected = without_shortcuts(model, ids, **settings)
    for generate in model.generate, lambda ids, **settings: [*model.stream_generate(ids, **settings)][-1]:
        calls.clear()
        assert torch.equal(generate(ids, **settings), expected) and calls["Norm"]
