"""Which format each operand of a linear layer gets in training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

from packmul._base.errors import prefixed
from packmul._native import Error
from packmul.operands.schemes import SCALE_RULES, canonical_name

ROLES = ("weight", "activation", "gradient")


@dataclass(frozen=True)
class Recipe:
    """A format for each operand, or None for full precision.

    Attributes:
        gradient: of the layer's output.
        scale_rule: how MX scales are rounded: "floor", or "ceil", with which nothing clips.
        stochastic: the operands that are rounded stochastically: a name, several, or True for all.
            It reads back as a tuple of those that have a format.
    """

    weight: str | None = None
    activation: str | None = None
    gradient: str | None = None
    scale_rule: str = "floor"
    stochastic: bool | str | Sequence[str] = ()

    def __post_init__(self) -> None:
        for role in ROLES:
            if (format := getattr(self, role)) is not None:
                with prefixed(f"recipe: the {role}: "):
                    object.__setattr__(self, role, canonical_name(format))
        if self.scale_rule not in SCALE_RULES:
            raise Error(f"recipe: scale_rule is 'floor' or 'ceil', not {self.scale_rule!r}.")
        object.__setattr__(self, "stochastic", self._stochastic_roles())

    def is_stochastic(self, role: str) -> bool:
        return role in self.stochastic  # type: ignore[operator]

    def _stochastic_roles(self) -> tuple[str, ...]:
        quantized = tuple(role for role in ROLES if getattr(self, role) is not None)
        if isinstance(self.stochastic, bool):
            return quantized if self.stochastic else ()
        is_several = isinstance(self.stochastic, list | tuple | set | frozenset)
        named = list(self.stochastic) if is_several else [self.stochastic]
        for role in named:
            if role not in quantized:
                raise Error(
                    f"recipe: stochastic is True, False, or names operands that have a format "
                    f"({', '.join(quantized) or 'here none'}), not {role!r}."
                )
        return tuple(role for role in quantized if role in named)


RecipeLike = Recipe | str | Sequence[str | None] | Mapping[str, object]


def as_recipe(given: RecipeLike) -> Recipe:
    if isinstance(given, Recipe):
        return given
    if isinstance(given, str):
        canonical_name(given)
        return Recipe(given, given, given)
    if isinstance(given, list | tuple) and len(given) == len(ROLES):
        return Recipe(*given)
    if isinstance(given, Mapping):
        known = [field.name for field in fields(Recipe)]
        for key in given:
            if key not in known:
                raise Error(f"recipe: {key!r} is none of {', '.join(known)}.")
        return Recipe(**given)  # type: ignore[arg-type]
    raise Error(
        "A recipe is a format's name, a Recipe, or a dict or tuple with a format for each of "
        f"weight, activation and gradient, not {given!r}."
    )
