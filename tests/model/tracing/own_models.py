"""Models as researchers write them, with no thought of us or of transformers' conventions."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

WIDTH, HEADS, HEAD = 32, 4, 8


class OwnConfig(PreTrainedConfig):
    model_type = "own"

    def __init__(self, style="fused", block_size=48, vocab_size=256, **kwargs):
        self.style = style
        self.block_size = block_size
        self.vocab_size = vocab_size
        super().__init__(**kwargs)


def split_heads(x):
    return x.view(x.size(0), x.size(1), -1, HEAD).transpose(1, 2)


def join_heads(y):
    return y.transpose(1, 2).contiguous().view(y.size(0), y.size(2), -1)


class GptBlock(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.style = config.style
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))
        if self.style == "written":
            self.register_buffer("bias", torch.ones(1, 1, config.block_size, config.block_size).tril())
        if self.style == "short memory":
            self.mix = nn.Parameter(torch.rand(WIDTH))
            self.conv = nn.Conv1d(WIDTH, WIDTH, 4, padding=3, groups=WIDTH)

    def forward(self, x):
        T = x.size(1)
        h = self.norm(x)
        if self.style == "short memory":
            h = h + self.mix * torch.cat([torch.zeros_like(h[:, :1]), h[:, :-1]], dim=1)
            h = F.silu(self.conv(h.transpose(1, 2))[..., :T]).transpose(1, 2)
        q, k, v = map(split_heads, self.qkv(h).split(WIDTH, dim=2))
        if self.style == "written":
            scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(HEAD))
            y = F.softmax(scores.masked_fill(self.bias[:, :, :T, :T] == 0, float("-inf")), dim=-1) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(join_heads(y))
        return x + self.mlp(x)


class RotaryBlock(nn.Module):
    """Rope from a table, norms with no weights, grouped keys and a squared ReLU."""

    def __init__(self, config):
        super().__init__()
        self.q = nn.Linear(WIDTH, WIDTH, bias=False)
        self.kv = nn.Linear(WIDTH, WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 64, bias=False)
        self.down = nn.Linear(64, WIDTH, bias=False)
        angles = torch.outer(torch.arange(config.block_size), 100.0 ** -torch.linspace(0, 1, HEAD // 2))
        self.register_buffer("cos", angles.cos()[None, :, None], persistent=False)
        self.register_buffer("sin", angles.sin()[None, :, None], persistent=False)

    def rotate(self, x):
        first, second = x.chunk(2, -1)
        cos, sin = self.cos[:, : x.size(1)], self.sin[:, : x.size(1)]
        return F.rms_norm(torch.cat([first * cos + second * sin, second * cos - first * sin], 3), (HEAD,))

    def forward(self, x):
        B, T, _ = x.shape
        h = F.rms_norm(x, (WIDTH,))
        k, v = self.kv(h).view(B, T, -1, HEAD).chunk(2, 2)
        heads = self.rotate(self.q(h).view(B, T, -1, HEAD)), self.rotate(k), v
        y = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in heads), is_causal=True, enable_gqa=True)
        x = x + self.out(join_heads(y))
        return x + self.down(F.relu(self.up(F.rms_norm(x, (WIDTH,)))).square())


class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.wte = nn.Embedding(config.vocab_size, WIDTH)
        if config.style != "rotary":
            self.wpe = nn.Embedding(config.block_size, WIDTH)
        self.h = nn.ModuleList([(RotaryBlock if config.style == "rotary" else GptBlock)(config) for _ in range(2)])
        self.lm_head = nn.Linear(WIDTH, config.vocab_size, bias=False)
        self.post_init()

    def _init_weights(self, module):
        pass

    def forward(self, idx, targets=None):
        T = idx.size(1)
        x = self.wte(idx)
        if self.config.style == "fused":
            assert T <= self.config.block_size, f"Cannot forward {T} tokens"  # noqa: SIM300
            x = x + self.wpe.weight[:T]
        elif self.config.style != "rotary":
            x = x + self.wpe(torch.arange(0, T, dtype=torch.long, device=idx.device))
        for block in self.h:
            x = block(x)
        if self.config.style == "rotary":
            return 15 * torch.tanh(self.lm_head(x).float() / 15)
        if targets is None:
            return self.lm_head(x[:, [-1], :]), None
        logits = self.lm_head(x)
        return logits, F.cross_entropy(logits[0], targets[0])
