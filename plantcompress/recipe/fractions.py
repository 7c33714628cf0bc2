"""The types of recipe keys and options that take a fraction or a percentage: `0.01` or `1%`."""

from decimal import Decimal, InvalidOperation
from typing import Annotated

from pydantic import BeforeValidator, Field

# A bare slowdown is a relative increase up to the first bound, and a ratio above 1 up to the second.
MAX_BARE_SLOWDOWN_FRACTION = 0.5
MAX_BARE_SLOWDOWN_RATIO = 3


def _parse_number(value: object, suffix: str = "") -> Decimal | None:
    """Return the finite number that precedes `suffix` in `value`, or None if `value` has another form."""
    text = str(value).strip()
    if not text.endswith(suffix):
        return None
    try:
        number = Decimal(text.removesuffix(suffix))
        return number if number.is_finite() and abs(number.adjusted()) < 100 else None
    except InvalidOperation:
        return None


def _convert_percentage(value: object) -> object:
    """Return a percentage as a fraction, and any other value unchanged."""
    percentage = _parse_number(value, "%")
    return value if percentage is None else float(percentage / 100)


def _convert_tolerance(value: object) -> object:
    """Return a percentage as a fraction. Reject a bare number that would allow 100% or more."""
    number = _parse_number(value)
    if number is not None and number >= 1:
        raise ValueError(f"a bare {number} would allow {number:.0%}; write {number}% for {number / 100}")
    return _convert_percentage(value)


def _convert_slowdown(value: object) -> object:
    """Return the relative increase that `value` allows: 0.2 for each of `20%`, `1.2x`, `0.2` and `1.2`."""
    ratio = _parse_number(value, "x")
    if ratio is not None:
        return float(ratio - 1)
    number = _parse_number(value)
    if number is None or number <= MAX_BARE_SLOWDOWN_FRACTION:
        return _convert_percentage(value)
    if 1 < number <= MAX_BARE_SLOWDOWN_RATIO:
        return float(number - 1)
    raise ValueError(f"a bare {number} is ambiguous; write a percentage such as 20% or a ratio such as 1.2x")


Proportion = Annotated[float, Field(ge=0, le=1), BeforeValidator(_convert_percentage)]
DropTolerance = Annotated[float, Field(ge=0, le=1), BeforeValidator(_convert_tolerance)]
IncreaseTolerance = Annotated[float, Field(ge=0), BeforeValidator(_convert_tolerance)]
SlowdownTolerance = Annotated[float, Field(ge=0), BeforeValidator(_convert_slowdown)]
