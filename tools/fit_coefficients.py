"""Fits the polynomials of `targets/llvm/math`, and writes them to its `coefficients.py` with the other constants.

python tools/fit_coefficients.py
"""

import textwrap
from itertools import pairwise
from pathlib import Path

import numpy as np
from mpmath import mp, mpf

mp.prec = 200
OUTPUT = Path(__file__).parent.parent / "src/tilewright/targets/llvm/math/coefficients.py"
PRECISION = {"FLOAT32": 24, "FLOAT64": 53}
POINTS, PIECES = 160, 16

HEADER = '''"""Written by tools/fit_coefficients.py: change that, and run it.

Each polynomial is a minimax fit, lowest degree first. The error beside it is that of the function that it serves.
"""

from tilewright.ir.dtypes import FLOAT32, FLOAT64

# fmt: off'''


def rounded(value, dtype, rounding="n"):
    return mp.fadd(value, 0, prec=PRECISION[dtype], rounding=rounding)


def minimax(columns, target):
    """Lawson's algorithm: least squares, with ever more weight where the error is largest."""
    weights = np.ones(len(target))
    for _ in range(60):
        solution = np.linalg.lstsq(columns * np.sqrt(weights)[:, None], target * np.sqrt(weights))[0]
        errors = abs(columns @ solution - target)
        weights *= errors / (errors.max() or 1) + 1e-9
        weights /= weights.max()
    return solution


def fit(function, low, high, weight, count, dtype):
    """The coefficients with the least weighted error, and that error. Each is rounded before the later are chosen."""
    xs = [low + (high - low) * (1 - mp.cospi((k + mpf(0.5)) / POINTS)) / 2 for k in range(POINTS)]
    powers = [np.array([weight(x) * x**degree for x in xs]) for degree in range(count)]
    residual = np.array([weight(x) * function(x) for x in xs])

    # In an orthonormal basis, float64 is enough to find a correction. Its first members span the highest powers.
    basis = []
    for degree in reversed(range(count)):
        values, polynomial = powers[degree], np.eye(count, dtype=object)[degree]
        for other_values, other_polynomial in basis:
            overlap = mp.fdot(values, other_values)
            values, polynomial = values - other_values * overlap, polynomial - other_polynomial * overlap
        length = mp.norm(values)
        basis.append((values / length, polynomial / length))
    columns = np.array([values for values, _ in basis], float).T

    coefficients = np.zeros(count, object)
    for degree in range(count):
        for _ in range(1 if degree else 2):
            steps = minimax(columns[:, : count - degree], residual.astype(float))
            for step, (values, polynomial) in zip(steps.tolist(), basis, strict=False):
                coefficients, residual = coefficients + polynomial * step, residual - values * step
        nearest = rounded(coefficients[degree], dtype)
        residual, coefficients[degree] = residual - powers[degree] * (nearest - coefficients[degree]), nearest
    return list(coefficients), max(abs(residual))


def listed(numbers, dtype, indent):
    text = ", ".join(str(np.dtype(dtype.lower()).type(float(number))) for number in numbers)
    return textwrap.fill(f"({text}),", 116, initial_indent=indent, subsequent_indent=" " * (len(indent) + 1))


def polynomials(name, meaning, function, low, high, weight, **counts):
    lines = [f"# {meaning}", f"{name} = {{"]
    for dtype, count in counts.items():
        end = high[dtype] if isinstance(high, dict) else high
        coefficients, error = fit(function, mpf(low), mpf(end), weight, count, dtype)
        lines += [f"    # Error 2^{float(mp.log(error, 2)):.1f}", listed(coefficients, dtype, f"    {dtype}: ")]
    return "\n".join([*lines, "}"])


def parts(name, meaning, value, count=2, rounding="n"):
    lines = [f"# {meaning}", f"{name} = {{"]
    for dtype in PRECISION:
        terms = []
        for _ in range(count):
            terms.append(rounded(value - sum(terms), dtype, rounding))
        lines.append(listed(terms, dtype, f"    {dtype}: "))
    return "\n".join([*lines, "}"])


def pieces(name, original, slope, count):
    """Polynomials for the ranges of x in which slope·x + 2 has one exponent and the same two leading fraction bits.

    Each is in stretch·x - centre. The stretch brings the first derivative near 1, where it rounds well.
    """
    stretch = rounded(mp.diff(original, 0), "FLOAT32")

    def function(u):
        return original(u / stretch)

    def piece(low, high):
        # The centre is moved to where the function's value is all but a float32.
        nearby = (rounded((low + high) / 2 + (high - low) * step / 4000, "FLOAT32") for step in range(-200, 200))
        centre = min(nearby, key=lambda u: abs(rounded(function(u), "FLOAT32") - function(u))) if low else mpf(0)
        value = rounded(function(centre), "FLOAT32")
        quotient, weight = lambda t: (function(centre + t) - value) / t, lambda t: abs(t) / function(centre + t)
        coefficients, error = fit(quotient, low - centre, high - centre, weight, count - 1, "FLOAT32")
        return [centre, value, *coefficients], error

    edges = [(2 ** (n // 4 + 1) * (1 + mpf(n % 4) / 4) - 2) / slope * stretch for n in range(PIECES + 1)]
    rows, errors = zip(*(piece(*ends) for ends in pairwise(edges)), strict=True)
    meaning = f"# {name.lower()} in pieces: the slope, the stretch, the centres, and a row for each degree"
    lines = [f"{meaning}. Error 2^{float(mp.log(max(errors), 2)):.1f}", f"{name}_PIECES = {slope}, {float(stretch)}, ("]
    return "\n".join([*lines, *(listed(row, "FLOAT32", "    ") for row in zip(*rows, strict=True)), ")"])


def of_root(function):
    return lambda z: function(mp.sqrt(z))


# fmt: off
def sections():
    yield parts("LN_2", "The next four are sums of positive terms, so that infinity times each is no NaN. ln(2)",
                mp.ln2, rounding="d")
    yield parts("LOG2_E", "log2(e)", 1 / mp.ln2, rounding="d")
    yield parts("LOG10_E", "log10(e)", 1 / mp.ln10, rounding="d")
    yield parts("LOG10_2", "log10(2)", mp.log10(2), rounding="d")
    yield parts("HALF_PI", "π/2", mp.pi / 2, 3)
    with mp.workprec(1400):
        digits = textwrap.wrap(f"{int(mp.ldexp(2 / mp.pi, 1280)):x}", 80)
    rows = "\n".join(f'    "{row}"' for row in digits)
    yield f"# The first 1280 bits of 2/π\nTWO_OVER_PI = int(\n{rows},\n    16,\n)"

    def exp2(r):
        return (2**r - 1) / r

    yield polynomials("EXP2", "(2^r - 1) / r for |r| <= 1/2", exp2, -0.5, 0.5, lambda r: abs(r) / 2**r,
                      FLOAT32=6, FLOAT64=11)
    yield polynomials("SHORT_EXP2", "The same, where most of the error is lost in a sum",
                      exp2, -0.5, 0.5, lambda r: abs(r) / 2**r, FLOAT32=5, FLOAT64=11)
    yield polynomials("WIDE_EXP2", "The same, for a float32 result", exp2, -0.5, 0.5, lambda r: abs(r) / 2**r,
                      FLOAT64=7)
    yield polynomials("EXP", "(e^r - 1 - r) / r² for |r| <= ln(2)/2", lambda r: (mp.expm1(r) - r) / r**2,
                      -0.3467, 0.3467, lambda r: r**2 / mp.exp(r), FLOAT32=5, FLOAT64=10)

    yield polynomials("LOG", "(ln(1 + f) - f) / f² for 3/4 <= 1 + f <= 3/2", lambda f: (mp.log1p(f) - f) / f**2,
                      -0.25, 0.5, lambda f: f**2 / abs(mp.log1p(f)), FLOAT32=9)
    reach = 0.1716**2
    yield polynomials("ATANH", "(2 atanh(s) - 2s) / s³, in s², for |s| <= 3 - √8",
                      of_root(lambda s: 2 * (mp.atanh(s) - s) / s**3), 0, reach, lambda z: z / 2, FLOAT64=7)
    yield polynomials("ATANH_TAIL", "(2 atanh(s) - 2s - 2s³/3) / s⁵, likewise",
                      of_root(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5), 0, reach, lambda z: z**2 / 2,
                      FLOAT64=7)
    yield polynomials("WIDE_LOG2", "2 atanh(s) / (s ln(2)), in s², for |s| <= 1/5 and a float32 result",
                      of_root(lambda s: 2 * mp.atanh(s) / s / mp.ln2), 0, 0.04, lambda z: mp.ln2 / 2, FLOAT64=5)

    yield polynomials("SIN", "(sin(r) - r) / r³, in r², for |r| <= 0.8", of_root(lambda r: (mp.sin(r) - r) / r**3),
                      0, 0.64, of_root(lambda r: r**3 / mp.sin(r)), FLOAT32=3, FLOAT64=6)
    yield polynomials("COS", "(cos(r) - 1) / r², likewise", of_root(lambda r: (mp.cos(r) - 1) / r**2),
                      0, 0.64, of_root(lambda r: r**2 / mp.cos(r)), FLOAT32=4, FLOAT64=7)

    yield polynomials("ATAN", "(atan(t) - t) / t³, in t², for |t| <= 1", of_root(lambda t: (mp.atan(t) - t) / t**3),
                      0, 1, of_root(lambda t: t**3 / mp.atan(t)), FLOAT32=9, FLOAT64=20)
    yield polynomials("SINH", "(sinh(x) - x) / x³, in x², for |x| <= 3/2", of_root(lambda x: (mp.sinh(x) - x) / x**3),
                      0, 2.25, of_root(lambda x: x**3 / mp.sinh(x)), FLOAT32=4, FLOAT64=8)
    yield polynomials("TANH", "(tanh(x) - x) / x³, in x², for |x| <= 5/8", of_root(lambda x: (mp.tanh(x) - x) / x**3),
                      0, 0.625**2, of_root(lambda x: x**3 / mp.tanh(x)), FLOAT32=5, FLOAT64=11)
    yield polynomials("ERF", "erf(x) / x - 1, in x², for |x| <= 1", of_root(lambda x: mp.erf(x) / x - 1),
                      0, 1, of_root(lambda x: x / mp.erf(x)), FLOAT32=7, FLOAT64=12)
    yield polynomials("ERFC", "log2(erfc(1 + t)) from t = 0 until erf rounds to 1", lambda t: mp.log(mp.erfc(1 + t), 2),
                      0, {"FLOAT32": 3, "FLOAT64": 5}, lambda t: mp.erfc(1 + t) * mp.ln2, FLOAT32=7, FLOAT64=17)
    yield pieces("TANH", mp.tanh, 3.25, 6)
    yield pieces("ERF", mp.erf, 7.25, 6)
# fmt: on


if __name__ == "__main__":
    OUTPUT.write_text("\n\n".join([HEADER, *sections()]) + "\n")
