"""For the constants that a config implies. `math.log` and `**` differ from one libm to another."""

from decimal import Context


def log(x: float) -> float:
    """The natural logarithm. `decimal` rounds it correctly, and needs no torch."""
    digits = Context(prec=40, traps=[])
    return float(digits.ln(digits.create_decimal_from_float(x)))
