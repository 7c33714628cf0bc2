"""The formats of numbers that every rendering and message shares."""

from plantcompress.formats.report import Interval

MISSING_VALUE = "-"


def format_percent(fraction: float | None) -> str:
    """Format a fraction as a percentage: 0.5 gives "50.00%"."""
    if fraction is None:
        return MISSING_VALUE
    return f"{100 * fraction:.2f}%"


def format_size(byte_count: float) -> str:
    """Format `byte_count` in decimal KB or MB."""
    if byte_count >= 1e6:
        return f"{byte_count / 1e6:,.2f} MB"
    return f"{byte_count / 1e3:.1f} KB"


def format_number(value: float | None, unit: str = "") -> str:
    """Format `value` with three significant digits, or as an integer from 1,000, and append `unit`."""
    if value is None:
        return MISSING_VALUE
    if value >= 1000:
        return f"{value:,.0f}{unit}"
    return f"{value:.3g}{unit}"


def format_milliseconds(milliseconds: float | None) -> str:
    """Format a duration with the unit "ms"."""
    return format_number(milliseconds, " ms")


def format_interval(interval: Interval | None) -> str:
    """Format an interval of fractions in percent: (0.1, 0.2) gives "10.0 to 20.0"."""
    if interval is None:
        return MISSING_VALUE
    lower_bound, upper_bound = interval
    return f"{100 * lower_bound:.1f} to {100 * upper_bound:.1f}"


def format_count(count: int) -> str:
    """Format an integer with thousands separators."""
    return f"{count:,}"
