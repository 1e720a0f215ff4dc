"""The understood forms of Python, and random programs made of them. Each ends in a tensor made from `x`."""

import re

SHAPE = (2, 3, 4)
# `k` is 3, and `ratio` 0.5.
FORMS = [
    # Lists are objects.
    "s = [2, -1]; s.append(2); x.reshape(s)",
    "s = [2, -1]; t = s; t.append(3); x.reshape(s)",
    "s = [2, -1]; t = s; t += [2]; x.reshape(s)",
    "s = (2, -1); t = s; t += (2,); x.reshape(s)",
    "s = [2, -1]; t = s[:]; u = list(s); v = s.copy(); t.append(2); u.append(2); v.append(2); x.reshape(s)",
    "s = t = [0, 1, 2]; s[0], s[2] = s[2], s[0]; x.permute(t)",
    "s = [0, 1, 2]; s.insert(0, s.pop()); s.reverse(); x.permute(*s)",
    "s = [2]; s.extend((3, -1)); s[1:2] = [1, 3]; s *= 1; x.reshape(s)",
    "s = [1]; t = s; s *= 2; x.reshape(t + [-1])",
    "s = list(x.shape); s[-1] //= 2; x.reshape(s + [2])",
    "a, *rest = x.shape; rest.append(a); x.reshape(rest)",
    "s = [2, -1]; assert s.append(2) is None; x.reshape(s)",
    "s = [4, -1, 2]; assert s.pop(); x.reshape(s)",
    "s = [1, 2]; x.reshape(s.pop(), s.pop(), -1)",
    "parts = []; parts.append(x.mT); parts.append(x[0]); parts[0]",
    # Indices
    "i = (1, 0); x[i]",
    "i = slice(1, None); x[:, i, ::2]",
    "x[..., None, k - 2][0]",
    "x[0].T",
    "x[0][1:, -1]",
    "x[:, np.newaxis, :None]",
    # Numbers
    "a = min(k, 2); k = k - 2; b = min(k, 2); x[:, :a, :b]",
    "x[:, :, : max(k, 1, -4)][:, : min([k - 1, 5])]",
    "x[:, :, int(-3 / 2)]",
    "x[:, :, int(-k / 2)]",
    "x[:, :, -3 // 2]",
    "x[:, :, -k % 4]",
    "x[:, :, : int(k / 2)]",
    "x[:, :, : math.ceil(k / 2)][:, math.floor(k / 2)]",
    "x[:, :, : round(2.5)][:, : abs(-2)]",
    "B, C, W = x.shape; x.reshape(B, int(W * ratio), int(C / ratio))",
    "B, C, W = x.shape; x.reshape(int(W * ratio * ratio), int(C / ratio**2), -1)",
    "x.reshape(divmod(7, 3) + (-1,))",
    "x.reshape(math.prod(x.shape[:2]), sum([1, 3]), True + 0)",
    "x.reshape(int(math.sqrt(16)), int(9**0.5), 2**1)",
    "x.reshape(len(x.shape), x.dim() - 1, x.numel() // (2 * x.ndim))",
    "x.reshape(len(x), -1)",
    # Which tensor is the result
    "y = x.mT; x",
    "y = x.mT; z = x",
    "y = x.mT; x = x[1]; y",
    "y = x; x = x.mT; y[0]",
    "x.mT; x.flatten(1)",
    "x, y = x.mT, x; y[1]",
    "a, b = x; b.T",
    "x.data.mT",
    # Whose function it is
    "from numpy import split\nsplit(x.numpy(), 2, 2)[1]",
    "from numpy import split as cut\ncut(x.numpy(), [1, 3], axis=2)[1]",
    "from torch import split\nsplit(x, 3, 2)[1]",
    "from numpy import repeat\nrepeat(x.numpy(), 2, 1)",
    "from numpy import transpose\ntranspose(x[0].numpy(), (0, 1))",
    "import numpy as torch\ntorch.split(x.numpy(), 4, 2)[0]",
    "import torch.nn.functional as G\nG.pixel_shuffle(x.reshape(4, 2, 3), 2)",
    "from einops import rearrange as r\nr(x, 'a b c -> c (b a)')",
    "x[0].numpy().transpose(0, 1)",
    "np.asarray(x[0]).repeat(2, 1)",
    "x[0].repeat(2, 1)",
    "min = max = 2; x[:, :min]",
    "F = 3; x.reshape(F, -1)",
    "np.swapaxes(x.numpy(), axis1=0, axis2=2)",
    "torch.swapaxes(x, axis0=0, axis1=1).to(x.device).type_as(x).contiguous(memory_format=torch.contiguous_format)",
    # Branches, loops and functions
    "x.mT if x.ndim == 3 and not 0 else x",
    "x.reshape(0 or 4, 1 and -1)",
    "x.mT if 1 < 2 <= 1 else x[0]",
    "x.mT if [1] == (1,) or 2 not in (1, 2) or 'a' != 'a' else x[0]",
    "if len(x.shape) == 2:\n    x = x.T\nelif isinstance((), tuple):\n    x = x[1]\nelse:\n    raise ValueError\nx",
    "if x.shape[0] > k:\n    raise ValueError(f'{k}')\nx.mT",
    "for axis in range(3):\n    if axis == 1:\n        continue\n    x = x.unsqueeze(axis)\nx",
    "s = [1]\nfor n in s:\n    if n == 3:\n        break\n    s.append(n + 1)\nx.reshape(*s, -1)",
    "i = 1; s = [2 - i for i in range(3)]; x.permute(s)[i]",
    "x.permute([a for a, _ in zip(reversed(range(3)), (1, 2, 3))])",
    "x.reshape([n for i, pair in enumerate([(2, 3), (4, 1)]) for n in pair if n != i])",
    "n = 1; g = (n for _ in range(2)); n = 2; x.reshape(*g, -1)",
    "a, b = map(lambda t: t.T, x.unbind(0)); b",
    "def f(t, s=[]):\n    s.append(2)\n    return t.reshape(*s, -1)\nf(f(x))",
    "n = 2\ndef f(t):\n    return t.reshape(n, -1)\nn = 3\nf(x)",
    "def f(t, *axes, last=0):\n    t = t.permute(*axes, last)\n    return t\nf(x, 0, 2, last=1)\nx",
    "with torch.no_grad():\n    y = x.mT\nprint(y.shape)\ny",
]
# Python either fails on these, or does what no plan can.
REFUSED = [
    "i = [1, 0]; x[i]",
    "i = [1, 0]; x[0, i]",
    "x[(1, 0),]",
    "x[range(2)]",
    "x[True]",
    "x.data = x.mT; x",
    "y = x; y.data = x.mT; x",
    "x.shape = (6, 4); x",
    "x.transpose_(0, 1); x",
    "assert x.transpose_(0, 1) is not None; x",
    "assert (x := x.mT) is not None; x",
    "x[0] = x[1]; x",
    "y = x[0]; y *= 2; x",
    "s.append(2); x.reshape(s)",
    "s = [2, -1]; self.grow(s); x.reshape(s)",
    "s = [2, -1]; n = self.grow(s); x.reshape(s)",
    "self.swap_(x); x.mT",
    "s = [2, -1]; s.sort(); x.reshape(s)",
    "s = [2, -1, 2]; del s[0]; x.reshape(s)",
    "x.reshape([2] + (-1,))",
    "split(x, 2)[0]",
    "from elsewhere import rearrange\nrearrange(x, 'a b c -> c b a')",
    "from numpy import *\nsplit(x, 2)[0]",
    "rearrange = 2; rearrange(x, 'a b c -> c b a')",
    "np.char.split(x, 2)[0]",
    "x.reshape(np.size(x))",
    "np.squeeze(x, 0)",
    "x.numpy().view(6, 4)",
    "y = np.moveaxis(x, 0, 0); x[0].transpose(0, 1)",
    "x.t()",
    "x.reshape(4 / 2, -1)",
    "x.reshape(int(x.shape[0] * r), -1)",
    "assert x.shape[0] == 3; x.mT",
    "y = x.mT; del y; y",
    "def f(t):\n    t = t.reshape(n, -1)\n    n = 2\n    return t\nn = 3\nf(x)",
    "def f(t):\n    return f(t)\nf(x)",
    "@doubled\ndef f(t):\n    return t.mT\nf(x)",
    "if a:\n  x = x.mT\n    x = x[0]",
]


def _number(rng, depth=2):
    if depth == 0 or rng.random() < 0.45:
        return rng.choice(["0", "1", "1", "2", "2", "3", "-1", "-2", "k", "a", "b", "s[0]", "t[-1]", "x.shape[-1]"])
    forms = ["({} + {})", "({} - {})", "({} * {})", "({} // {})", "({} % {})", "min({}, {})", "max({}, {})"]
    forms += ["int({} / {})", "math.ceil({} / {})", "abs({})", "int({} * 0.5)", "({} or {})", "len(s)", "s.pop()"]
    if rng.random() < 0.1:
        return f"({_number(rng, 0)} if {_test(rng)} else {_number(rng, 0)})"
    return rng.choice(forms).format(_number(rng, depth - 1), _number(rng, depth - 1))


def _test(rng):
    forms = ["{} < {}", "{} == {}", "{} != {}", "{} >= {}", "{} % 2", "not {}", "{} in s", "0 < {} <= {}", "s == t"]
    test = rng.choice(forms).format(_number(rng, 1), _number(rng, 0))
    return f"{test} {rng.choice(['and', 'or'])} {_test(rng)}" if rng.random() < 0.2 else test


def _tensor(rng):
    forms = ["", ".mT", ".flatten()", ".transpose(0, -1)", ".unsqueeze({d})", "[{n}]", "[..., {n}:]", "[:{n}]"]
    forms += ["[..., {n}:{m}]", ".reshape({n}, -1)", ".reshape(*s, -1)", ".tile(t)", ".movedim({d}, 0)", "[None, ::2]"]
    forms += [".narrow(-1, {n}, 1)", ".chunk(2, -1)[0]", ".repeat_interleave(2, {d})", ".select({d}, {n})"]
    return rng.choice("xy") + rng.choice(forms).format(n=_number(rng), m=_number(rng), d=rng.randint(-2, 1))


def _statement(rng, may_nest=True):
    forms = ["{v} = {n}", "{v} += {n}", "a, b = b, {n}", "{l} = [{n}, {m}]", "t = s", "t = s[::-1]", "{l}.append({n})"]
    forms += ["{l} += [{n}]", "{l}[0] = {n}", "{l} = {l} + [1]", "{x} = {t}", "{x} = {t}", "x, y = y, {t}", "{t}"]
    forms += ["assert {c}"]
    if may_nest and rng.random() < 0.25:
        head = rng.choice([f"if {_test(rng)}:", f"if {_test(rng)}:", "for b in range(2):", "for a in t[:2]:"])
        body = "raise ValueError" if rng.random() < 0.1 else _statement(rng, False)
        return f"{head}\n    {body}" + (
            f"\nelse:\n    {_statement(rng, False)}" if head[0] == "i" and rng.random() < 0.4 else ""
        )
    names = {"v": rng.choice("abk"), "l": rng.choice("st"), "x": rng.choice("xy")}
    return rng.choice(forms).format(n=_number(rng), m=_number(rng), t=_tensor(rng), c=_test(rng), **names)


def random_program(rng):
    statements = [_statement(rng) for _ in range(rng.randint(1, 4))]
    return "\n".join(["y = x[:]; a = k; b = 2; s = [2, 1]; t = [1]", *statements, _tensor(rng)])


_WORDS = [*"()[]{},:.*-=@~'\"#\\\n\t", " ", "...", "None", "->", "**", "//", "0", "-1", "9" * 19, "1e400", "0.5", "é"]
_WORDS += [
    "x",
    "s",
    "k",
    "self",
    "np.",
    "torch.",
    "F.",
    ".T",
    ".shape",
    "()",
    " if ",
    " not ",
    " in ",
    "lambda:",
    "True",
]


def damaged(rng, text):
    """The text with a few pieces dropped, doubled, swapped or put in."""
    pieces = re.findall(r"\w+|\W", text)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(pieces))
        other = rng.choice(pieces)
        pieces[at] = rng.choice(["", pieces[at] * 2, other, other, rng.choice(_WORDS), pieces[at] + rng.choice(_WORDS)])
    return "".join(pieces)
