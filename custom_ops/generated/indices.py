"""The integer expressions by which a generated kernel finds its values.

They are kept as sums of multiples, with known bounds. So a reshape usually costs no division, a load can tell that
it is part of an aligned vector, and two ways to reach one value give the same text.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Variable:
    """An integer from 0 to `size` - 1 that only the running thread knows."""

    text: str
    size: int
    # For a quotient: what was divided, by what, and the remainder. The two can then be put together again.
    division: "tuple[Index, int, Variable] | None" = field(default=None, compare=False)


@dataclass(frozen=True)
class Index:
    """A constant plus a multiple of each of some variables."""

    constant: int = 0
    terms: tuple[tuple[Variable, int], ...] = ()

    @staticmethod
    def of(variable: Variable) -> "Index":
        return _index(0, {variable: 1})

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.constant + other, self.terms)
        factors = Counter(dict(self.terms))
        factors.update(dict(other.terms))
        return _index(self.constant + other.constant, factors)

    def __mul__(self, factor: int) -> "Index":
        return _index(self.constant * factor, {variable: own * factor for variable, own in self.terms})

    def __divmod__(self, divisor: int) -> "tuple[Index, Index]":
        whole = _index(self.constant // divisor, {variable: factor // divisor for variable, factor in self.terms})
        rest = _index(self.constant % divisor, {variable: factor % divisor for variable, factor in self.terms})
        if rest.largest < divisor:
            return whole, rest
        # Dividing in units of the common factor lets the eight values of a vector share one division.
        unit = math.gcd(divisor, rest.alignment)
        units, within = divmod(rest, unit) if unit > 1 else (rest, Index())
        divisor //= unit
        remainder = Variable(f"(({units}) % {divisor})", divisor)
        quotient = Variable(f"(({units}) / {divisor})", units.largest // divisor + 1, (units, divisor, remainder))
        return whole + Index.of(quotient), Index.of(remainder) * unit + within

    def __str__(self) -> str:
        parts = [variable.text if factor == 1 else f"{factor} * {variable.text}" for variable, factor in self.terms]
        if self.constant or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts)

    @property
    def smallest(self) -> int:
        return self.constant + sum(min(0, factor) * (variable.size - 1) for variable, factor in self.terms)

    @property
    def largest(self) -> int:
        return self.constant + sum(max(0, factor) * (variable.size - 1) for variable, factor in self.terms)

    @property
    def alignment(self) -> int:
        """What all of its variables' factors are multiples of. It is 0 if there are none."""
        return math.gcd(*(factor for _, factor in self.terms))

    def below(self, bound: int) -> str:
        """The condition that it is less than `bound`."""
        units, unit = self._in_units()
        return f"({units} < {-((self.constant - bound) // unit)})"

    def clamped(self, size: int) -> "Index | None":
        """Itself wherever that is from 0 to `size` - 1, and otherwise some index that is. None if it never is."""
        units, unit = self._in_units()
        first = max(units.smallest, -(self.constant // unit))
        last = min(units.largest, (size - 1 - self.constant) // unit)
        if first > last:
            return None
        if (first, last) == (units.smallest, units.largest):
            return self
        inside = Variable(f"min(max({units + -first}, 0), {last - first})", last - first + 1)
        return (Index.of(inside) + first) * unit + self.constant

    def _in_units(self) -> "tuple[Index, int]":
        """Its variable part as a multiple of its alignment, which the eight values of a vector have in common."""
        unit = self.alignment or 1
        return divmod(Index(0, self.terms), unit)[0], unit


def _index(constant: int, factors: dict[Variable, int]) -> Index:
    factors = {variable: factor for variable, factor in factors.items() if factor and variable.size > 1}
    for quotient, factor in factors.items():
        if quotient.division:
            dividend, divisor, remainder = quotient.division
            if factor == divisor * factors.get(remainder, 0):
                others = {variable: own for variable, own in factors.items() if variable not in (quotient, remainder)}
                return _index(constant, others) + dividend * factors[remainder]
    return Index(constant, tuple(sorted(factors.items(), key=lambda term: term[0].text)))


def ravel(place: Sequence[Index], shape: Sequence[int]) -> Index:
    """The number of the value at `place`, counting row by row."""
    flat = Index()
    for index, size in zip(place, shape, strict=True):
        flat = flat * size + index
    return flat


def unravel(flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The place of the value that has the number `flat`."""
    place = []
    for axis in reversed(range(len(shape))):
        if math.prod(shape[:axis]) == 1 and shape[axis] > 1:
            flat, index = Index(), flat  # the outermost axis takes all that is left
        else:
            flat, index = divmod(flat, shape[axis])
        place.append(index)
    return tuple(reversed(place))
