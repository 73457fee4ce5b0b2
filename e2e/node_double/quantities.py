"""Kubernetes' amounts, such as 100m and 1Gi."""

import re
from fractions import Fraction

SUFFIXES = {
    "": Fraction(1),
    **{suffix: Fraction(1, 1000**power) for power, suffix in enumerate("mun", 1)},
    **{suffix: Fraction(1000**power) for power, suffix in enumerate("kMGTPE", 1)},
    **{f"{suffix}i": Fraction(1024**power) for power, suffix in enumerate("KMGTPE", 1)},
}


def parse(quantity: str) -> Fraction:
    number = re.sub("[A-Za-z]+$", "", quantity)
    return Fraction(number) * SUFFIXES[quantity.removeprefix(number)]
