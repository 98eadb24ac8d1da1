"""Tells from names and shapes what each matrix does in its model.

Names are llama.cpp's, or those of transformers, diffusers, ComfyUI and PyTorch's own layers.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

Role = Literal[
    "head",
    "classifier",
    "embedding",
    "value",
    "key",
    "query",
    "attention_output",
    "gate_or_up",
    "down",
]

# The ends of layers' names.
_ROLES: dict[Role, str] = {
    "head": r"^output|lm_head|embed_out|(predictions|lm_head)\.decoder|vocab_projector",
    "classifier": r"classifier(\.\d+)?|^(score|fc|head|head\.fc|heads\.head)",
    "embedding": r"token_embd|embed_tokens|wte|shared|embed_in|(word|tok|token)_emb\w*"
    r"|backbone\.embeddings",
    "value": r"\w*attn_(v|qkv|kv_b)|(v|qkv|kv_b|add_v)_proj|(in|v)_proj_weight|c_attn"
    r"|(to_)?(v|qkv)|v_lin|value|query_key_value",
    "key": r"\w*attn_k|k_proj(_weight)?|(to_)?k|k_lin|key",
    "query": r"\w*attn_q|q_proj(_weight)?|(to_)?q|q_lin|query",
    "attention_output": r"attn_output|o_proj|attn\.(c_|out_)?proj|to_out\.0|out_lin"
    r"|attention\.(output\.)?dense",
    "gate_or_up": r"ffn_(gate|up)\w*|(gate|up|gate_up)_proj|c_fc|fc1|w[13]|wi(_[01])?"
    r"|intermediate\.dense",
    "down": r"ffn_down\w*|down_proj|mlp\.c_proj|ff\w*\.net\.2|(img|txt)_mlp\.2|ffn\.(2|lin2)|fc2|w2"
    r"|DenseReluDense\.wo|output\.dense|dense_4h_to_h",
}
_ROLE_PATTERNS = {role: re.compile(rf"(^|\.)({end})$") for role, end in _ROLES.items()}

_OF_A_TRANSFORMER = re.compile(
    r"attn|attention|lm_head|token_embd|embed_tokens|backbone\.embeddings", re.IGNORECASE
)
_IN_A_BLOCK = re.compile(r"(^|\.)\d+\.")
_EXPERT_NUMBER = re.compile(r"(?<=experts)\.(\d+)")
_NUMBER = re.compile(r"[0-9]{1,9}")
_NAMED_AS_FIRST = re.compile(r"(^|[._])(in|inputs?|enc|encoder?|emb\w*|first|stem)[._\d]")
_ROUTER = re.compile(r"(gate_inp|router(\.layer)?)$")
_LORA_FACTOR = re.compile(r"\.lora_[AB]\.")
_POSITION_TABLE = re.compile(
    r"(attn_rel_b|relative_attention_bias|token_type\w*|wpe|embed_positions)$"
    r"|rel_pos|emb_pos|position_emb|(^|[._])pos_emb[a-z]*$"
)
#: In an image or video model, the layers before the first block and after the last.
OUTER_LAYER = re.compile(
    r"(\w+_in|\w+_embedder|\w+_embed|\w+_embedding|\w+_emb|\w+_projection|\w+_out|patchify_proj"
    r"|\w*final_layer|\w+_linear|modF|adaln_single|head|out|input_blocks\.0)\."
)
# In no block, and not that of an encoder or a vision tower.
_LAST_NORM = re.compile(
    r"((?!encoder|vis)[^\d.][^.]*\.)*(output_norm|ln_f|(final_)?(layer_?)?norm)\.bias"
)


@dataclass(frozen=True)
class Matrix:
    names: tuple[str, ...]
    """The tensor's, which has several if it is tied."""
    shape: tuple[int, ...]
    """[outputs, inputs], with the experts in front if it is a stack."""
    is_convolution: bool = False
    is_tied_head: bool = False
    """Whether it is known to be both looked up and multiplied, whatever its names."""
    is_table: bool = False
    """Whether it is looked up."""

    @property
    def layers(self) -> list[str]:
        """Without the name under which PEFT wraps a layer."""
        return [name.removesuffix(".weight").removesuffix(".base_layer") for name in self.names]

    @property
    def is_in_block(self) -> bool:
        return bool(_IN_A_BLOCK.search(self.layers[0]))

    @property
    def is_position_table(self) -> bool:
        return any(map(_POSITION_TABLE.search, self.layers))

    @property
    def is_kernel(self) -> bool:
        return self.is_convolution or (len(self.shape) > 2 and self.names[0].endswith(".weight"))

    @property
    def is_lora_factor(self) -> bool:
        return bool(_LORA_FACTOR.search(self.layers[0]))

    @property
    def is_router(self) -> bool:
        # An MLP's gate may go by the same name, but it widens its input.
        is_gate = self.layers[0].endswith(".gate") and self.shape[-2] < self.shape[-1]
        return is_gate or bool(_ROUTER.search(self.layers[0]))


@dataclass(frozen=True)
class Place:
    """Where a matrix sits: number `index` of the `count` that differ only in their layer."""

    role: Role | None
    index: int = 0
    count: int = 1
    heads_per_key: int = 1
    experts: int = 0
    is_in_transformer: bool = False
    """Whether it is a transformer's embedding or head, or lies in one of its blocks."""
    width: int = 0
    """Of the model's widest block."""
    is_for_text: bool = False
    """Whether the model reads tokens and nothing else."""
    is_outer: bool = False
    """Whether it is an input or output layer of a transformer that has no tokens."""
    reads_features: bool = False
    """Whether its inputs may be the model's own, which nothing has normalized."""
    is_alone: bool = False
    """Whether it is the model's only matrix."""
    has_statistics: bool = False
    """Whether rounding is guided by calibration or an importance matrix."""

    def in_first(self, fraction: int) -> bool:
        return self.index < self.count // fraction

    @property
    def is_sensitive(self) -> bool:
        """The first and last eighth of the layers, and every third between."""
        past_first = self.index - self.count // 8
        return past_first < 0 or self.index >= 7 * self.count // 8 or past_first % 3 == 2


def find_places(
    matrices: Sequence[Matrix],
    heads_per_key: int = 0,
    experts: int = 0,
    *,
    is_transformer: bool = False,
    is_in_order: bool = True,
) -> dict[Matrix, Place]:
    """What is not given follows from the names and shapes.

    `is_in_order` says that they come as the model defines them. A file has sorted them by name.
    """
    is_transformer |= any(_OF_A_TRANSFORMER.search(name) for it in matrices for name in it.names)
    roles = {it: _role(it, is_transformer) for it in matrices}
    if "head" not in roles.values():
        roles |= dict.fromkeys(_unnamed_heads(roles), "head")
    has_tokens = "head" in roles.values()
    reads_signals = any(it.is_kernel for it in matrices if not it.is_in_block)
    first_layers = set() if has_tokens else _first_layers(matrices, is_transformer, is_in_order)
    width = max((min(it.shape[-2:]) for it in matrices if it.is_in_block), default=0)
    heads_per_key = heads_per_key or _heads_per_key(roles)
    experts = experts or max((_experts(it) for it in matrices if roles[it] == "down"), default=0)
    ranks = _ranks(matrices)

    def place(matrix: Matrix, role: Role | None) -> Place:
        is_inside = role in ("head", "embedding") or matrix.is_in_block
        is_outer = not has_tokens and bool(OUTER_LAYER.match(matrix.names[0]))
        return Place(
            role,
            *ranks[matrix],
            heads_per_key,
            experts,
            is_in_transformer=is_transformer and is_inside,
            width=width,
            is_for_text=has_tokens and not reads_signals,
            is_outer=is_transformer and is_outer and role != "classifier",
            reads_features=matrix in first_layers,
            is_alone=len(matrices) == 1,
        )

    return {matrix: place(matrix, role) for matrix, role in roles.items()}


def last_norm(shapes: Mapping[str, tuple[int, ...]], width: int) -> tuple[str, ...]:
    """The names of its gain and bias among a model's tensors; none, unless it has both."""
    biases = [name for name in shapes if _LAST_NORM.fullmatch(name)]
    names = (biases[0].removesuffix("bias") + "weight", biases[0]) if len(biases) == 1 else ()
    return names if all(shapes.get(name) == (width,) for name in names) else ()


def _role(matrix: Matrix, is_transformer: bool) -> Role | None:
    if matrix.is_tied_head:
        return "head"
    found = (role for role, end in _ROLE_PATTERNS.items() if any(map(end.search, matrix.layers)))
    role = next(found, None)
    if is_transformer or role is None:
        return role
    # Elsewhere, names such as `fc2` and `value` mean other things.
    return "classifier" if role in ("head", "classifier") else None


def _unnamed_heads(roles: dict[Matrix, Role | None]) -> list[Matrix]:
    """The layers that score each row of a table, or else the embedding, which may be tied."""
    outside = [it for it in roles if not (it.is_in_block or it.is_position_table)]
    tables = {it.shape for it in outside if it.is_table and it.shape[0] > it.shape[-1]}
    scoring = [it for it in outside if not it.is_table and it.shape in tables]
    return scoring or [it for it, role in roles.items() if role == "embedding"]


def _first_layers(
    matrices: Sequence[Matrix], is_transformer: bool, is_in_order: bool
) -> set[Matrix]:
    """The first linear layer, and any whose inputs no other matrix could make."""
    if len(matrices) == 1 or any(it.is_kernel for it in matrices):
        return set()
    made = Counter(it.shape[-1 if it.is_table else -2] for it in matrices)
    layers = [it for it in matrices if not it.is_table and it.names[0].endswith("weight")]
    # A square layer does not feed itself.
    all_unfed = {it for it in layers if made[it.shape[-1]] == int(it.shape[-2] == it.shape[-1])}
    unfed = {it for it in all_unfed if not it.is_in_block}
    # What lies outside a transformer's blocks comes in no telling order.
    if is_transformer:
        return unfed
    if is_in_order:
        return {*unfed, *layers[:1]}
    # Where no number, shape or name tells, each layer that may be the first counts.
    earliest = _lowest_numbered(layers)
    named_so = {it for it in earliest if _NAMED_AS_FIRST.search(it.names[0])}
    return unfed | (earliest & all_unfed or named_so or earliest)


def _lowest_numbered(matrices: Sequence[Matrix]) -> set[Matrix]:
    """Those that no other precedes, as `fc1` does `fc2`, and `0.down` does `1.up`."""
    numbers = {
        it: [
            (it.names[0][: found.start()], int(found[0])) for found in _NUMBER.finditer(it.names[0])
        ]
        for it in matrices
    }
    lowest = dict(sorted(chain.from_iterable(numbers.values()), reverse=True))
    return {it for it, own in numbers.items() if all(lowest[start] == n for start, n in own)}


def _ranks(matrices: Sequence[Matrix]) -> dict[Matrix, tuple[int, int]]:
    """A layer's experts share a rank, whether they are one stack or a tensor each."""
    series: dict[str, dict[Matrix, tuple[int, ...]]] = defaultdict(dict)
    for matrix in matrices:
        parts = _EXPERT_NUMBER.sub("", matrix.layers[0]).split(".")
        numbers = tuple(int(part) for part in parts if part.isdecimal() and len(part) < 10)
        series[".".join(part for part in parts if not part.isdecimal())][matrix] = numbers
    ranks: dict[Matrix, tuple[int, int]] = {}
    for members in series.values():
        order = {numbers: index for index, numbers in enumerate(sorted(set(members.values())))}
        ranks |= {matrix: (order[numbers], len(order)) for matrix, numbers in members.items()}
    return ranks


def _heads_per_key(roles: dict[Matrix, Role | None]) -> int:
    queries, keys = (
        max((it.shape[-2] for it, role in roles.items() if role == wanted), default=0)
        for wanted in ("query", "key")
    )
    return queries // keys if queries and keys else 1


def _experts(matrix: Matrix) -> int:
    if number := _EXPERT_NUMBER.search(matrix.names[0]):
        return int(number[1][:9]) + 1
    return matrix.shape[0] if len(matrix.shape) == 3 else 0
