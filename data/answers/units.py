"""Reading the words beside a number: scales, units of measurement, and the things counted."""

import re
from collections import Counter
from dataclasses import dataclass

SCALES = {
    "dozen": 12,
    "hundred": 10**2,
    "thousand": 10**3,
    "lakh": 10**5,
    "million": 10**6,
    "crore": 10**7,
    "billion": 10**9,
    "trillion": 10**12,
}
CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "₹": "rupee", "Rs": "rupee"}

# What a number counts is open-ended ("apples"), so the list holds the words that change a value.
_CHANGES_VALUE = re.compile(
    rf"\b(?:(?:{'|'.join(SCALES)}|third|quarter|fourth|fifth|sixth|eighth|tenth)(?:th)?s?"
    r"|half|halves|percent|or|and|not|maybe|wrong|incorrect|least|most|plus|minus|negative"
    r"|zero|one|two|three|four|five|six|seven|eight|nine|ten|bn|mn|factorial|repeating|recurring"
    r"|pi|i|e|sqrt|root|sin|cos|tan|cot|log|ln|[ap]\.?m)\b|^\s*(?:squared|cubed)",
    re.IGNORECASE,
)

# Each line is a unit's symbol, and then its other spellings in the singular.
_METRIC = (
    "m meter metre, g gram gramme, s second sec, L l liter litre, Hz hertz, J joule, W watt,"
    "V volt, A ampere amp, N newton, Pa pascal, K kelvin, F farad, C coulomb, T tesla, H henry,"
    "Ω ohm, mol mole, eV electronvolt, cal calorie, Wh, pc parsec, B byte, bit, M molar"
)
_OTHER = (
    "minute min, hour h hr, day, week wk, month, year yr, decade, century centuries,"
    "inch in inches, foot ft feet, yard yd, mile mi, Å angstrom, acre, hectare ha,"
    "pound lb, ounce oz, ton tonne, gallon gal, quart qt, pint, cup, tablespoon tbsp,"
    "teaspoon tsp, degree deg °, radian rad, arcsecond arcsec, erg, atm, amu,"
    "dollar usd buck, cent penny pennies pence, euro eur, yen, rupee inr"
)
_PREFIXES = {
    **{"tera": "T", "giga": "G", "mega": "M", "kilo": "k", "deci": "d", "centi": "c"},
    **{"milli": "m", "micro": "μ", "nano": "n", "pico": "p", "": ""},
}
_ABBREVIATIONS = {
    **{"mph": "mile/hour", "kph": "km/hour", "kmph": "km/hour", "cc": "cm^3", "micron": "μm"},
    **{"celsius": "C", "centigrade": "C", "fahrenheit": "F", "kilo": "kg", "kilos": "kg"},
}
_POWERS_BEFORE = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_POWERS_AFTER = {"squared": 2, "cubed": 3}
_FACTOR = re.compile(r"(/|°|[^\W\d_]+)(?: ?\^? ?\{?(-?\d)\}?)?")
_NOT_A_NOUN = frozenset(["a", "an", "the", "of", "each", "total", "left", "more", "unit", "units"])
_MONEY = frozenset([*CURRENCIES.values(), "cent"])


def _spellings() -> dict[str, str]:
    names = {}
    for table, prefixes in ((_METRIC, _PREFIXES), (_OTHER, {"": ""})):
        for symbol, *others in map(str.split, table.split(",")):
            for long, short in prefixes.items():
                for name in (symbol, *others):
                    names[short + name] = short + symbol
                    if len(name) > 1:
                        names[f"{long}{name}"] = names[f"{long}{name}s"] = short + symbol
    return names | {"kms": "km", "kgs": "kg", "cms": "cm", "Km": "km", "Kg": "kg"}


_SYMBOLS = _spellings()


@dataclass(frozen=True)
class Unit:
    """A unit as powers of known measures, with the stems of the other words beside the number."""

    measures: frozenset[tuple[str, int]] = frozenset()
    nouns: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.measures or self.nouns)

    def agrees(self, other: "Unit") -> bool:
        """Whether a number means the same with either unit. A unit may be left out."""
        if not self or not other:
            return True
        if not self.measures or not other.measures:
            return not self.nouns.isdisjoint(other.nouns)
        fewer, more = sorted((self.measures, other.measures), key=len)
        # A wage of $5 is one of $5 per hour, and a temperature of 30° is one of 30 °C.
        may_be_short = all(name in _MONEY or name == "degree" for name, _ in fewer)
        return fewer == more or (may_be_short and fewer < more)


def is_measure(word: str) -> bool:
    """Whether a word names a unit of measurement, such as `km` or `Hours`."""
    return bool(_symbol(word)) or word.lower() in _ABBREVIATIONS


def changes_value(words: str) -> bool:
    """Whether these words change the value of the number before them, as "million" does."""
    return bool(_CHANGES_VALUE.search(words))


def read_unit(words: str) -> Unit:
    """Parse a unit in plain text such as `m/s^2`, `square feet` or `red apples`."""
    words = re.sub(r"[A-Za-z]+", lambda word: _ABBREVIATIONS.get(word[0].lower(), word[0]), words)
    powers: Counter[str] = Counter()
    nouns = set()
    sign, power, latest = 1, 1, ""
    for word, exponent in _FACTOR.findall(words):
        lower = word.lower()
        if lower in ("/", "per", "a", "an") and word != "A":
            sign = -1
        elif lower in _POWERS_BEFORE:
            power = _POWERS_BEFORE[lower]
        elif lower in _POWERS_AFTER and latest:
            powers[latest] *= _POWERS_AFTER[lower]
        elif symbol := _symbol(word):
            powers[symbol] += sign * power * int(exponent or 1)
            power, latest = 1, symbol
        elif lower not in _NOT_A_NOUN:
            nouns.add(re.sub(r"(?:ie|e|y)?s?$", "", lower, count=1))
    # In "12 eggs per day" the measure only says how often the eggs are counted.
    is_rate_of_count = nouns and all(power < 0 for power in powers.values())
    return Unit(frozenset(() if is_rate_of_count else powers.items()), frozenset(nouns))


def _symbol(word: str) -> str:
    # Case tells mW from MW, and says nothing in a word that is spelled out.
    return _SYMBOLS.get(word) or (_SYMBOLS.get(word.lower(), "") if len(word) > 2 else "")
