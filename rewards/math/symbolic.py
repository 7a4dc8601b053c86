"""Equality of two LaTeX answers, by math-verify.

Nothing here is bounded, and `configure` patches sympy: only `symbolic_server` imports it.
"""

import re
from typing import Any, NoReturn

import sympy
import sympy.physics.units  # `simplify` needs it, and it cannot be imported once eval is closed.
from latex2sympy2_extended import latex2sympy2
from math_verify import verify
from math_verify.grader import is_equation, should_treat_as_complex
from sympy.parsing import sympy_parser

# math-verify's unit rule would read 2m, 3ab and "40 thousand" as 2, 3 and 40.
_NORMALIZATION = latex2sympy2.NormalizationConfig(
    units=False, malformed_operators=True, nits=True, boxed="none"
)
# R and r are two variables.
_CONVERSION = latex2sympy2.ConversionConfig(lowercase_symbols=False)
# math-verify takes a difference below 10**-digits for zero; its default is 15.
_DIGITS = 100
_BASE = re.compile(r"\d+_\{?(\d+)\}?")
_E_NOTATION = re.compile(r"(?<![\w.])(\d+\.\d+|\d+(?=e\d|E))[eE]([-+]?\d+)(?![\w.])")
_READ_PRODUCT = latex2sympy2._Latex2Sympy.convert_postfix_list


def configure() -> None:
    """Read decimals exactly and 2(3) as a product, and close sympy's route to `eval`."""
    # The parser hands number tokens to sympy.Number, which evaluates them as Python and
    # returns floats, which math-verify then rounds to six places.
    latex2sympy2._Latex2Sympy.parse_number = _exact_number
    latex2sympy2._Latex2Sympy.convert_postfix_list = _product
    sympy_parser.eval_expr = _refuse_eval


def equal(answer: str, gold: str) -> bool:
    """Whether two normalized answers have one value. Raises on LaTeX that does not parse."""
    # The parser drops the base of a numeral such as 52_8, and cannot calculate with one.
    answer_base, gold_base = _BASE.fullmatch(answer), _BASE.fullmatch(gold)
    if answer_base and (not gold_base or answer_base[1] != gold_base[1]):
        return False
    if any(re.search(r"\d_", side) and not _BASE.fullmatch(side) for side in (answer, gold)):
        return False
    # Decided once for both sides, because a real x and a complex x are different symbols.
    real = not should_treat_as_complex(f"{answer} {gold}")
    ours, theirs = _parse(answer, real), _parse(gold, real)
    # math-verify would take the 0 of x + 2y = 0 for the answer.
    if is_equation(ours) != is_equation(theirs) and r"\in" not in answer + gold:
        return False
    # It also finds any two equations equal that have no solution.
    if is_equation(ours) and is_equation(theirs) and ours.free_symbols != theirs.free_symbols:
        return False
    if "%" not in answer + gold and _provably_differ(ours, theirs):
        return False
    verdict = verify(
        theirs, ours, numeric_precision=_DIGITS, allow_set_relation_comp=True, timeout_seconds=None
    )
    return bool(verdict)


def _parse(latex: str, real: bool) -> Any:
    # math_verify.parse would search the text again, and settle for any fragment that parses.
    latex = _E_NOTATION.sub(r"(\1 \\times 10^{\2})", latex).replace("°", r"^\circ")
    return latex2sympy2.latex2sympy(
        latex,
        is_real=real,
        convert_degrees=bool(re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", latex)),
        normalization_config=_NORMALIZATION,
        conversion_config=_CONVERSION,
    )


def _provably_differ(first: Any, second: Any) -> bool:
    """Whether two expressions differ at one point.

    That spares a slow simplification, and tells apart numbers too small for math-verify.
    """
    # math-verify compares a lone symbol by its name.
    sides = (first, second)
    if not all(isinstance(s, sympy.Expr) and not (s.is_Symbol or s.is_Matrix) for s in sides):
        return False
    variables = sorted(first.free_symbols | second.free_symbols, key=str)
    point = {each: sympy.Rational(n + 3, 2 * n + 11) for n, each in enumerate(variables)}
    difference = (first - second).doit().subs(point)
    return bool(difference.is_positive or difference.is_negative)


def _exact_number(_parser: object, text: str) -> Any:
    return sympy.Rational(text.replace(",", ""))


def _product(parser: object, factors: list[Any], first: int = 0) -> Any:
    """Keep 2(3) a product: the parser would add the two, as if they were a mixed number."""
    product = _READ_PRODUCT(parser, factors, first)
    hides_it = first and isinstance(product, sympy.Rational)
    return sympy.Mul(1, product, evaluate=False) if hides_it else product


def _refuse_eval(*_arguments: object) -> NoReturn:
    raise ValueError("An answer is never evaluated as Python.")
