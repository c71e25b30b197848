"""The lines from which programs are made. Each is continuous, so rounding cannot make it jump.

`generator.Fields` fills in what is in braces, `a|b` is a choice, and `~` parts the statements of a
form. A change to this file gives every seed another program.
"""

WIDTHS = (1, 3, 4, 7, 8, 8, 16, 16, 24, 32, 33, 64, 64, 128)
ACTIVATIONS = [
    "F.relu(#)",
    "F.relu(#)",
    "F.gelu(#)",
    "F.gelu(#, approximate='tanh')",
    "F.silu(#)",
    "#.sigmoid()",
    "#.tanh()",
    "-#",
    "F.leaky_relu(#, 0.1)",
    "F.hardswish(#)",
    "F.relu6(#)",
    "F.softplus(#)",
    "F.elu(#)",
    "#.abs()",
    "#.square()",
    "#.sin()",
    "#.clamp(-0.5, 1)",
    "(#.abs() + 1).log()",
    "(#.square() + 1).rsqrt()",
    "(-#.abs()).exp()",
    "#.erf()",
    "F.mish(#)",
]
# How often a kind of operator is drawn, and its forms.
KINDS = [
    (
        6,
        [
            "F.linear({x}, {W}, {B})",
            "F.linear({x}, {W})",
            "{x} @ {W}.T + {B}",
            "torch.einsum('...i,ji->...j', {x}, {W})",
        ],
    ),
    (
        2,
        [
            "{act:F.linear({x}, {W}, {B})}",
            "{act:F.linear({x}, {W}, {B})} * F.linear({x}, {W}, {B})",
            "{x} + F.linear({x}, {S}, {L})",
        ],
    ),
    (
        1,
        [
            "{x} @ {same}.mT / {last} ** 0.5",
            "{x}.mT @ {same} / 8",
            "torch.einsum('...ik,...jk->...ij', {x}, {same}) * 0.25",
        ],
    ),
    (5, ["{conv}", "{conv}", "{act:{conv}}"]),
    (
        2,
        [
            "F.max_pool{d}d({x}, {2|3}, {1|2}, {0|1}, ceil_mode={False|True})",
            "F.adaptive_avg_pool{d}d({x}, {1|1|2|3})",
        ],
    ),
    (
        1,
        [
            "F.avg_pool{d}d({x}, {2|3}, {1|2}, {0|1}, {False|True}, {False|True})",
            "F.interpolate({x}, scale_factor=2.0{mode})",
        ],
    ),
    (
        3,
        [
            "F.layer_norm({x}, ({n},), {L}, {L})",
            "F.layer_norm({x}, ({n},))",
            "F.rms_norm({x}, ({n},), {L}, 1e-5)",
        ],
    ),
    (
        1,
        [
            "t = {x}.to(self.wide) ~ "
            "(t * (t.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()).to(self.dtype) * {L}"
        ],
    ),
    (
        2,
        [
            "F.group_norm({x}, {groups}, {C}, {C})",
            "F.batch_norm({x}, {C}, {C}.abs() + 0.5, {C}, {C})",
            "F.normalize({x}, dim={a}, eps=0.1)",  # or it jumps at 0 along an axis of size 1
        ],
    ),
    (4, ["{act:{x}}"]),
    (
        2,
        [
            "{x}.softmax({a})",
            "{x}.softmax(-1)",
            "{x}.log_softmax({a})",
            "{x}.softmax(-1, dtype=self.wide).to(self.dtype)",
        ],
    ),
    (
        2,
        [
            "q, k, v = {Q}, {Q}, {Q} ~ "
            "F.scaled_dot_product_attention(q, k, v, "
            "{None|is_causal=True|{keep}|{keep}|{bias}}){merge}"
        ],
    ),
    (
        1,
        [
            "q, k, v = {Q}, {Q}, {Q} ~ "
            "((q @ k.mT * 0.25).masked_fill(~{keep}, -torch.inf).softmax(-1) @ v){merge}"
        ],
    ),
    (
        7,
        [
            "{x} + {y}",
            "{x} * {y}",
            "{y} - {x}",
            "{y} * {x}",
            "{x} / ({y}.abs() + 1)",
            "torch.{maximum|minimum}({x}, {y})",
        ],
    ),
    (
        2,
        [
            "{x} {+|*|/|-} {0.5|2|3|1.25}",
            "1 - {x}",
            "{x} * torch.tensor(0.75)",
            "{x} * {x}.narrow({a}, 0, 1)",
            "{x} + {x}.flip({a})",
        ],
    ),
    (
        3,
        [
            "{x}.{sum|mean|amax|amin|logsumexp}({a}, keepdim={True|False})",
            "{x} - {x}.{mean|amax}({a}, keepdim=True)",
            "{x}.mean()",
        ],
    ),
    (
        1,
        [
            "{x}.var({a}, correction=0, keepdim=True)",
            "{x}.norm(dim={a})",
            "{x}.max({a}).values",
            "{x}.topk(2, {a}).values",
        ],
    ),
    (
        1,
        [
            "{x}.cumsum({a})",
            "{x}.cumsum(-1) * 0.25",
            "{x} * {mask}.cumsum(-1).to(self.dtype) * 0.125",
        ],
    ),
    (
        4,
        [
            "{x}.transpose({a}, {a2})",
            "{x}.movedim({a}, {a2}).contiguous()",
            "{x}.flatten({a}, {a2})",
            "{x}.unsqueeze({a})",
        ],
    ),
    (
        2,
        [
            "{x}.unflatten({a}, ({factor}, -1))",
            "{x}.reshape(-1, {last})",
            "{x}.squeeze({unit})",
            "{x}.tril()",
            "{x}.triu(1)",
        ],
    ),
    (
        3,
        [
            "{x}[{at}{1:|:-1|::2|1::2|-1:|:1|-3:|0|-1}]",
            "{x}[{at}: {size} // 2]",
            "{x}.chunk(2, {a})[{0|1}]",
            "F.glu({x}, {a})",
        ],
    ),
    (
        1,
        [
            "{x}.unsqueeze({a}).expand({stars}2, *{x}.shape[{a}:])",
            "{x}.repeat_interleave(2, {a})",
            "{y}.expand_as({x})",
        ],
    ),
    (
        2,
        [
            "torch.cat([{x}, {same}], {a})",
            "torch.stack([{x}, {same}], {a})",
            "torch.cat([{x}[{at}:1], {x}], {a})",
        ],
    ),
    (
        2,
        [
            "F.pad({x}, ({0|1|2}, {0|1|3}), value={0.0|1.5})",
            "F.pad({x}, (0, 0, 1, 0))",
            "{x}.roll({1|-2}, {a})",
            "{x}.flip({a})",
        ],
    ),
    (
        1,
        [
            "F.pad({x}, (1, 2) * {d}, mode='{reflect|replicate}')",
            "p, q = {x}.chunk(2, -1) ~ torch.cat([-q, p], -1) * {y} + {x}",
        ],
    ),
    (
        2,
        [
            "{x}.gather({a}, {ids} % {size})",
            "{x}.index_select({a}, {rows} % {size})",
            "{x}[{at}({range} * 3) % {size}]",
        ],
    ),
    (
        1,
        [
            "{x} + F.embedding({tokens}, {E})",
            "{x} + F.embedding(torch.arange({x}.shape[-2], device={x}.device) % 50, {E})",
        ],
    ),
    (
        2,
        [
            "torch.where({mask}, {x}, {y})",
            "{x}.masked_fill({mask}, {0|-2.5})",
            "{x} * {mask}",
            "torch.where({x} > 0, {x}, {x} * 0.25)",
        ],
    ),
    (
        1,
        [
            "{x} + ({range}.to(self.wide) * 0.125).{sin|cos}().to(self.dtype){tail}",
            "{x} * ({range} % 3){tail}",
        ],
    ),
    (
        1,
        [
            "({x}.to(self.wide) {+|*} {y}).to(self.dtype)",
            "{x}.to(self.wide).sum({a}, keepdim=True).to(self.dtype)",
        ],
    ),
    (
        2,
        [
            "t = {x} * 2 ~ t[{at}{:1|1:|::2|-1}] {=|+=|*=} 0.5 ~ t",
            "t = {x}.clone() ~ t.{add_|mul_}({y}) ~ t.relu_()",
        ],
    ),
    (
        1,
        [
            "t = {x} + 1 ~ u = t[{at}:1] ~ t.masked_fill_({mask}, 0.25) ~ t * u",
            "t = {x}.clone() ~ t[{at}1:] = {x}[{at}:-1] ~ t",
        ],
    ),
    (
        1,
        [
            "t = {state} * 0.5 ~ {state}.{copy_|add_}({x}) ~ t + {state}",
            "{state}[{at}-1] = {x}[{at}0] ~ {state} {+|*} {x}",
        ],
    ),
    (
        1,
        [
            "{state}[{at}{places}] = {x}[{at}:2] ~ {state} + {x}",
            "{state}.index_add_({a}, {places}, {x}[{at}:2]) ~ {state} * 1.5",
        ],
    ),
]
DRAWS = [forms for count, forms in KINDS for _ in range(count)]
