"""The words after a number: a multiplier, a unit, or something that changes what is said."""

import re
from dataclasses import dataclass
from fractions import Fraction

MULTIPLIERS = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SMALL_NUMBERS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
seventeen eighteen nineteen"""
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBER_WORDS = {word: value for value, word in enumerate(SMALL_NUMBERS.split())}
NUMBER_WORDS |= {word: 10 * value for value, word in enumerate(TENS.split(), 2)}
ORDINALS = "half third fourth fifth sixth seventh eighth ninth tenth"
PARTS = {word: value for value, word in enumerate(ORDINALS.split(), 2)} | {"quarter": 4}
# With one of these, a number is not the answer as it stands.
QUALIFIERS = """or and not no nor never but unless if maybe perhaps possibly probably either otherwise wrong incorrect
more less fewer least most greater above below over under plus minus negative squared cubed factorial doubled halved
half halve third quarter fourth fifth tenth hundredth thousandth pi root mod modulo base lakh crore"""
# Of each kind of unit: the names of each size.
SIZES: dict[str, dict[str, Fraction | int]] = {
    "length": {
        "mm millimeter millimetre": 1,
        "cm centimeter centimetre": 10,
        "m meter metre": 1000,
        "km kilometer kilometre": 10**6,
        "nm nanometer nanometre": Fraction(1, 10**6),
        "in inch inche": Fraction("25.4"),
        "ft foot feet": Fraction("304.8"),
        "yd yard": Fraction("914.4"),
        "mi mile": 1609344,
    },
    "mass": {"mg milligram": 1, "g gram": 1000, "kg kilogram": 10**6, "lb pound": Fraction("453592.37")},
    "time": {"ms millisecond": Fraction(1, 1000), "s sec second": 1, "min minute": 60, "h hr hour": 3600, "day": 86400},
    "volume": {"ml milliliter millilitre": 1, "l liter litre": 1000},
    "money": {"cent": 1, "dollar usd": 100},
    "energy": {"j joule": 1, "kj kilojoule": 1000},
    "power": {"w watt": 1, "kw kilowatt": 1000},
    "pressure": {"pa pascal": 1, "kpa": 1000},
    "frequency": {"hz hertz": 1, "khz": 1000},
    **{names.split()[-1]: {names: 1} for names in ("deg degree", "rad radian", "percent", "n newton", "v volt", "ohm")},
    **{names.split()[-1]: {names: 1} for names in ("mol mole", "k kelvin", "c celsius", "f fahrenheit", "amp ampere")},
}
KNOWN = {
    name: (kind, Fraction(size))
    for kind, sizes in SIZES.items()
    for names, size in sizes.items()
    for name in names.split()
}
POWERS = {"square": 2, "sq": 2, "cubic": 3}


@dataclass(frozen=True)
class Unit:
    kinds: frozenset[tuple[str, int]] = frozenset()  # with their powers. A word that we do not know is its own kind
    size: Fraction = Fraction(1)
    multiplier: int = 1

    def is_only(self, kind: str) -> bool:
        return self.kinds == {(kind, 1)}


def _singular(word: str) -> str:
    return word if word in KNOWN else word.removesuffix("s")


def is_unit_word(word: str) -> bool:
    """For one that stands bare, and so might be variables."""
    return _singular(word.lower()) in KNOWN or bool((len(word) > 2 and re.search("[aeiou]", word)) or word == "mph")


def number_in_words(text: str) -> Fraction | None:
    """Up to ninety-nine, or so many parts, as in "two thirds"."""
    *words, last = re.split("[- ]", text.lower())
    denominator = PARTS.get(last.removesuffix("s"))
    values = [NUMBER_WORDS.get(word, -1) for word in (words if denominator else [*words, last])]
    is_number = len(values) == 1 or (len(values) == 2 and values[0] >= 20 and 0 < values[1] < 10)
    return Fraction(sum(values), denominator or 1) if is_number and min(values) >= 0 else None


def read_unit(text: str) -> Unit | None:
    """None if the words do more than name a unit."""
    text = text.replace("%", " percent ").replace("\u00b0", " degree ").replace("mph", "mi/h").lower()
    text = re.sub(r"degrees? *(?=[cf]\b|celsius|fahrenheit)", "", re.sub("[«»]", " ", text))
    text = re.sub(r"(?<=[a-z] )squared", "^2", text).replace("per cent", "percent")
    kinds: dict[str, int] = {}
    size = Fraction(1)
    multiplier = sign = scale = 1
    for word, exponent in re.findall(r"([^\W\d_]+|/) *(?:\^ *\{? *(-?\d))?", text):
        name = _singular(word)
        if name in QUALIFIERS.split() or word in QUALIFIERS.split() or name in NUMBER_WORDS:
            return None
        if name in MULTIPLIERS:
            multiplier *= MULTIPLIERS[name]
        elif name in ("/", "per"):
            sign = -1
        elif name in POWERS:
            scale = POWERS[name]
        else:
            kind, factor = KNOWN.get(name, (name, Fraction(1)))
            power = sign * scale * int(exponent or 1)
            kinds[kind] = kinds.get(kind, 0) + power
            size *= factor**power
            scale = 1
    return Unit(frozenset(kinds.items()), size, multiplier)
