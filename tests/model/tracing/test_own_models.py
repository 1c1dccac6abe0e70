"""Users' own architectures run unedited, or are refused with the line and the remedy."""

import inspect
import math
import re
import runpy
import shutil
from functools import reduce
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Interpreter
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from autodeploy import CheckpointError, ConfigError, RequestError, UnsupportedModelError
from autodeploy.custom_ops.attention.attention import attention
from autodeploy.model.task import Task
from autodeploy.model.tracing.export import export
from autodeploy.tools.check import check
from autodeploy.transforms.graph import argument, value
from tests.helpers import assert_matches, deploy, greedy, random_tokens
from tests.manual import examples
from tests.model.test_checkpoint import edit_weights
from tests.model.tracing import own_models
from tests.model.tracing.own_models import HEAD, HEADS, WIDTH, OwnConfig, OwnModel, join_heads, split_heads

INF = math.inf


def save_own(folder, style):
    """As a checkpoint with its code. Returns the model's own forward pass, in the form that our helpers call."""
    torch.manual_seed(0)
    auto_map = {"AutoConfig": "gpt.OwnConfig", "AutoModelForCausalLM": "gpt.OwnModel"}
    model = OwnModel(OwnConfig(style, auto_map=auto_map)).eval()
    model.save_pretrained(folder)
    shutil.copy(own_models.__file__, folder / "gpt.py")

    def forward(tokens, use_cache):
        result = model(tokens, tokens)
        return SimpleNamespace(logits=result if style == "rotary" else result[0])

    forward.device = "cpu"
    return forward


@pytest.mark.parametrize("style", ["fused", "written", "rotary", "short memory"])
def test_it_matches_its_own_forward_pass_under_chunking_reuse_and_preemption(tmp_path, style):
    model = save_own(tmp_path, style)
    cache = {"max_tokens": 64, "tokens_per_block": 4, "block_reuse_config": {"snapshot_interval": 8}}
    llm = deploy(tmp_path, trust_remote_code=True, max_seq_len=None, max_num_tokens=7, kv_cache_config=cache)
    assert llm.max_seq_len == 48
    prompts = [random_tokens(length, seed=length) for length in (1, 9, 12, 18)]
    assert_matches(llm, model, prompts, new_tokens=14)
    for _ in range(2):
        assert_matches(llm, model, [prompts[3] + [7, 8]], new_tokens=2, score_prompts=False)
    assert llm.stats()["preemptions"] > 0
    assert llm.stats()["prefix_hit_tokens"] > 0
    with pytest.raises(RequestError, match="48"):
        llm.generate([random_tokens(60)], greedy(), use_tqdm=False)


def test_check_compares_with_a_forward_pass_that_gives_only_the_last_token(tmp_path):
    save_own(tmp_path, "written")
    report = check(deploy(tmp_path, trust_remote_code=True, max_seq_len=None), longest=12)
    assert 0 < report.error <= report.allowed


def test_a_stored_mask_that_is_not_the_traced_one_is_refused(tmp_path):
    save_own(tmp_path, "written")
    edit_weights(tmp_path, lambda weights: weights["h.1.bias"].triu_(-3))
    with pytest.raises(CheckpointError, match=r"h\.1\.bias.*differs from what the model's __init__ makes"):
        deploy(tmp_path, trust_remote_code=True, max_seq_len=None)


def test_the_guides_example_runs(tmp_path, monkeypatch):
    [code] = [code for page, code in examples("python") if page == "own-architecture.md"]
    (tmp_path / "my_gpt.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    assert check(runpy.run_path("my_gpt.py", run_name="__main__")["llm"], longest=20).passed


def test_the_context_never_exceeds_a_table_of_positions(tmp_path):
    save_own(tmp_path, "short memory")
    with pytest.raises(ConfigError, match="48 is the most that the model's code and tables allow"):
        deploy(tmp_path, trust_remote_code=True, max_seq_len=49)


class Layers(nn.Module):
    """Adds the result of each function to the residual stream in turn, so that one export tries them all."""

    def __init__(self, *layers, head=lambda self, x: x):
        super().__init__()
        torch.manual_seed(0)
        self.config = PreTrainedConfig()
        self.is_causal = True
        self.layers, self.head = layers, head
        self.embed = nn.Embedding(256, WIDTH)
        self.table = nn.Embedding(64, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.temperature = nn.Parameter(torch.rand(HEADS, 1, 1))
        self.start = nn.Parameter(torch.randn(1, 2, WIDTH))
        self.depthwise = nn.Conv1d(WIDTH, WIDTH, 3, groups=WIDTH, dilation=2)
        self.dense = nn.Conv1d(WIDTH, WIDTH, 2)
        self.grouped = nn.Conv1d(WIDTH, WIDTH, 2, groups=4, padding=1)
        self.centred = nn.Conv1d(WIDTH, WIDTH, 3, groups=WIDTH, padding=1)
        self.mha = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, HEADS, 16, batch_first=True), 1)
        self.by_head = nn.Conv1d(HEAD, HEAD, 3, groups=HEAD, padding=2)
        self.register_buffer("tril", torch.ones(64, 64).tril())
        self.eval().requires_grad_(False)

    def heads(self, x):
        return map(split_heads, self.qkv(x).chunk(3, -1))

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = F.layer_norm(x + layer.forward(self, x, ids, ids.shape[1]), (WIDTH,))
        return self.head(self, x)


def layer(function):
    return SimpleNamespace(forward=function, line=inspect.getsourcelines(function)[1], name=function.__name__)


def distance(T):
    return torch.arange(T)[:, None] - torch.arange(T)


def exported_matches(model, last_only=False):
    """Runs the graph on packed sequences, and the model on each alone."""
    graph, constants, limit, _ = export(model, Task.GENERATE)
    prompts = [random_tokens(length, seed=length) for length in (7, 19, 5)]
    tokens, positions = torch.tensor([(t, i) for prompt in prompts for i, t in enumerate(prompt)]).int().T
    interpreter = Interpreter(model, graph=graph)
    interpreter.fetch_attr = lambda name: constants[name] if name in constants else model.state_dict()[name]
    if last_only:
        prompts = [prompt[: end + 1] for prompt in prompts for end in range(len(prompt))]
    expected = torch.cat([model(torch.tensor([prompt])).view(-1, WIDTH) for prompt in prompts])
    torch.testing.assert_close(interpreter.run(tokens, positions)[0], expected, atol=1e-4, rtol=0)
    return graph.find_nodes(op="call_function", target=attention), limit


@layer
def additive_mask_and_repeated_keys(self, x, ids, T):
    q, k, v = self.heads(x)
    k = k[:, :2, None].expand(1, 2, 2, T, HEAD).reshape(1, HEADS, T, HEAD)
    scores = q @ k.mT / math.sqrt(HEAD) + torch.full((T, T), -INF).triu(1)
    return join_heads(scores.float().softmax(-1).type_as(q) @ v[:, :2].repeat_interleave(2, 1))


@layer
def einsum_with_keys_in_the_middle(self, x, ids, T):
    q, k, v = self.qkv(x).view(1, T, 3, HEADS, HEAD).unbind(2)
    scores = 5 * torch.tanh(torch.einsum("bihd,bjhd->bijh", q, k) / 10)
    scores = torch.where(((distance(T) >= 0) & (distance(T) < 5))[..., None], scores, -1e9)
    return torch.einsum("bijh,bjhd->bihd", scores.softmax(2), v).flatten(2)


@layer
def one_head_and_a_softmax_by_hand(self, x, ids, T):
    q, k, v = self.qkv(x).chunk(3, -1)
    scores = (0.2 * q @ k.transpose(1, 2)) * self.tril[:T, :T] - 1e4 * (1 - self.tril[:T, :T])
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return torch.bmm(powers / powers.sum(-1, keepdim=True), v)


@layer
def groups_by_broadcasting(self, x, ids, T):
    q, k, v = self.heads(x)
    scores = q.view(1, 2, 2, T, HEAD) @ k[:, :2, None].mT
    weights = scores.masked_fill(~torch.ones(T, T, dtype=torch.bool).tril(), -INF).softmax(-1)
    return join_heads((weights @ v[:, :2, None]).flatten(1, 2))


@layer
def learned_temperature(self, x, ids, T):
    q, k, v = self.heads(x)
    return join_heads(((q @ k.mT) * self.temperature).masked_fill(distance(T) < 0, -INF).softmax(-1) @ v)


@layer
def fused_with_a_window(self, x, ids, T):
    mask = torch.ones(T, T).tril().triu(-2).bool()
    return join_heads(F.scaled_dot_product_attention(*self.heads(x), attn_mask=mask, scale=0.3))


@layer
def torchs_own_module(self, x, ids, T):
    return self.mha(x, x, x, attn_mask=nn.Transformer.generate_square_subsequent_mask(T))[0]


@layer
def torchs_own_encoder(self, x, ids, T):
    tokens_first = x.transpose(0, 1)
    mask = torch.ones(len(tokens_first), len(tokens_first)).tril().log()
    return self.encoder(x, mask=mask)


@layer
def flex_with_a_window_and_a_cap(self, x, ids, T):
    q, k, v = self.heads(x)
    mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < 6), None, None, T, T, device="cpu")
    capped = flex_attention(q, k[:, :2], v[:, :2], lambda s, *_: 3 * (s / 3).tanh(), mask, enable_gqa=True)
    return join_heads(capped)


@layer
def interface_with_no_mask(self, x, ids, T):
    name = "autodeploy" if torch.compiler.is_exporting() else "sdpa"
    return ALL_ATTENTION_FUNCTIONS[name](self, *self.heads(x), None, is_causal=True)[0].flatten(2)


def test_attention_is_found_by_what_it_computes():
    spellings = [
        (additive_mask_and_repeated_keys, 2, 0),
        (einsum_with_keys_in_the_middle, 4, 5),
        (one_head_and_a_softmax_by_hand, 1, 0),
        (groups_by_broadcasting, 2, 0),
        (learned_temperature, 4, 0),
        (fused_with_a_window, 4, 3),
        (torchs_own_module, 4, 0),
        (torchs_own_encoder, 4, 0),
        (flex_with_a_window_and_a_cap, 2, 6),
        (interface_with_no_mask, 4, 0),
    ]
    nodes, limit = exported_matches(Layers(*(spelling for spelling, _, _ in spellings)))
    found = [(value(argument(node, "key")).shape[1], argument(node, "window")) for node in nodes]
    assert found == [(kv_heads, window) for _, kv_heads, window in spellings]
    assert limit == 64


def test_a_long_window_is_found_without_building_its_mask():
    @layer
    def windowed(self, x, ids, T):
        mask = (distance(T) >= 0) & (distance(T) <= 100_000)
        return join_heads(F.scaled_dot_product_attention(*self.heads(x), attn_mask=mask))

    [node], limit = exported_matches(Layers(windowed))
    assert (argument(node, "window"), limit) == (100_001, None)


def windowed_once_it_matters(window, long_path=lambda y: y):
    def forward(self, x, ids, T):
        if window >= T:
            return join_heads(F.scaled_dot_product_attention(*self.heads(x), is_causal=True))
        mask = (distance(T) >= 0) & (distance(T) < window)
        return long_path(join_heads(F.scaled_dot_product_attention(*self.heads(x), attn_mask=mask)))

    return layer(forward)


def test_paths_for_short_and_long_sequences_are_joined_if_they_agree():
    nodes, limit = exported_matches(Layers(windowed_once_it_matters(6), windowed_once_it_matters(15)))
    assert ([argument(node, "window") for node in nodes], limit) == ([6, 15], None)
    assert export(Layers(windowed_once_it_matters(15, torch.neg)), Task.GENERATE).limit == 15
    with pytest.raises(UnsupportedModelError, match="another path for 6 tokens than for 7"):
        export(Layers(windowed_once_it_matters(6, torch.neg)), Task.GENERATE)


def written_into(shifted, place, entries):
    shifted[:, place] = entries
    return shifted


def test_positions_shifts_and_causal_convolutions_in_their_many_spellings():
    spellings = [
        lambda self, x, ids, T: self.table(torch.arange(1, T + 1)),
        lambda self, x, ids, T: self.table.weight[3 : 3 + T],
        lambda self, x, ids, T: self.table(torch.ones_like(ids).cumsum(-1) - 1),
        lambda self, x, ids, T: self.linear(x + 0.1 * F.pad(x, (0, 0, 1, -1))),
        lambda self, x, ids, T: F.pad(x[:, :-3], (0, 0, 3, 0)),
        lambda self, x, ids, T: F.pad(x[:, 1:], (0, 0, 1, 0)),
        lambda self, x, ids, T: torch.cat([self.start, x[:, :1], x], 1)[:, :T],
        lambda self, x, ids, T: torch.cat([x[:, :1], x[:, 1:] + self.linear(x[:, 1:]).sigmoid() * x[:, :-1]], 1),
        lambda self, x, ids, T: written_into(torch.zeros_like(x), slice(2, None), x[:, :-2]),
        lambda self, x, ids, T: written_into(x.roll(1, 1), 0, 0),
        lambda self, x, ids, T: x.roll(2, 1) * (torch.arange(T) > 1)[:, None],
        lambda self, x, ids, T: self.embed(F.pad(ids, (1, -1), value=9)),
        lambda self, x, ids, T: self.depthwise(F.pad(x, (0, 0, 4, 0)).mT).mT,
        lambda self, x, ids, T: self.dense(torch.cat([x.new_zeros(1, WIDTH, 2), x.mT], 2))[..., :-1].mT,
        lambda self, x, ids, T: F.silu(self.grouped(x.mT))[..., :T].mT,
        lambda self, x, ids, T: F.pad(x, (0, 0, 2, 0)).unfold(1, 3, 1).mean(-1),
        lambda self, x, ids, T: F.avg_pool1d(F.pad(x.mT, (2, 0)), 3, 1).mT,
        lambda self, x, ids, T: x.diff(dim=1, prepend=torch.zeros_like(x[:, :1])),
        lambda self, x, ids, T: self.by_head(x.mT.reshape(HEADS, HEAD, T))[..., :T].reshape(1, WIDTH, T).mT,
        lambda self, x, ids, T: self.embed((F.pad(ids.long() * -(3**33), (1, -1)) ^ ids) % 251),
    ]
    _, limit = exported_matches(Layers(*map(layer, spellings)))
    assert limit == 61


@pytest.mark.parametrize(
    "head", [lambda self, x: self.linear(x[:, -1]).tanh(), lambda self, x: self.linear(x[:, -1:, :]).squeeze(1)]
)
def test_a_head_on_the_last_token_is_applied_to_each(head):
    exported_matches(Layers(fused_with_a_window, head=head), last_only=True)


def weighing(weights):
    """A layer whose attention weights are `weights(self, scores, ids, distances)`, where a refusal should point."""

    def attend(self, x, ids, T):
        q, k, v = self.heads(x)
        return join_heads(weights(self, q @ k.mT, ids, distance(T)) @ v)

    return SimpleNamespace(forward=attend, line=layer(weights).line)


def hide(scores, hidden):
    return scores.masked_fill(hidden, -INF)


WRONG_WEIGHTS = {
    "token 0 sees the later token 1": lambda self, s, ids, d: hide(s, d < -1).softmax(-1),
    "softmax is not over the keys": lambda self, s, ids, d: hide(s, d < 0).softmax(-2),
    "adds a bias": lambda self, s, ids, d: hide(s - 0.01 * d, d < 0).softmax(-1),
    "depends on the weight": lambda self, s, ids, d: (s + self.temperature * d).softmax(-1),
    "depends on the tokens": lambda self, s, ids, d: hide(s, (d < 0) | (ids == 0)).softmax(-1),
    "more than one scale": lambda self, s, ids, d: hide(s.clamp(max=50), d < 0).softmax(-1),
    "nor chunked": lambda self, s, ids, d: hide(s, (d < 0) | (d > 900) & (torch.arange(len(d)) > 3)).softmax(-1),
}
ATTENTION_NEAR_MISSES = {reason: weighing(weights) for reason, weights in WRONG_WEIGHTS.items()} | {
    "is not causal": layer(lambda self, x, ids, T: join_heads(F.scaled_dot_product_attention(*self.heads(x)))),
}
WRONG_MIXING = {
    "conv1d.default mixes tokens": lambda self, x, ids, T: self.centred(x.mT).mT,
    "pad.default mixes tokens": lambda self, x, ids, T: F.pad(x, (0, 0, -1, 1)),
    "roll.default mixes tokens": lambda self, x, ids, T: x.roll(2, 1) * (torch.arange(T) > 0)[:, None],
    "index.Tensor mixes tokens": lambda self, x, ids, T: x[:, (torch.arange(T) - 16).clamp(min=0)],
    "cumsum.default mixes tokens": lambda self, x, ids, T: x.cumsum(1),
    "slice.Tensor mixes tokens": lambda self, x, ids, T: x[:, -1:],
    "depends on the length": lambda self, x, ids, T: x / T,
    "deals one token's values out": lambda self, x, ids, T: x.mT.reshape(x.shape),
    "another path for 13 tokens": lambda self, x, ids, T: x if T % 2 else -x,
}
OTHER_NEAR_MISSES = {reason: layer(function) for reason, function in WRONG_MIXING.items()}


@pytest.mark.parametrize("layers", [ATTENTION_NEAR_MISSES, OTHER_NEAR_MISSES], ids=["attention", "other"])
def test_one_refusal_gives_every_near_miss_with_its_line_and_a_remedy(layers):
    with pytest.raises(UnsupportedModelError) as refusal:
        export(Layers(*layers.values()), Task.GENERATE)
    entries = str(refusal.value).split("\n- ")[1:]
    assert len(entries) == len(layers)
    for reason, each in layers.items():
        [entry] = [entry for entry in entries if f"(at test_own_models.py:{each.line})" in entry]
        problem, code, remedy = entry.split("\n")
        assert reason in problem
        assert reason in code
        assert re.fullmatch(r"  \w.{20,}\.", remedy)


def test_one_odd_entry_in_a_stored_mask_is_found():
    model = Layers(weighing(lambda self, s, ids, d: hide(s, self.tril[: len(d), : len(d)] == 0).softmax(-1)))
    model.tril = torch.ones(600, 600).tril()
    model.tril[411, 567] = 1
    with pytest.raises(UnsupportedModelError, match="token 411 sees the later token 567"):
        export(model, Task.GENERATE)


def test_a_loop_over_the_tokens_is_named():
    @layer
    def loop(self, x, ids, T):
        return reduce(torch.add, [x[:, t] for t in range(T)])

    with pytest.raises(UnsupportedModelError, match=r"(?s)for t in range\(T\).*no loop over the tokens"):
        export(Layers(loop), Task.GENERATE)
