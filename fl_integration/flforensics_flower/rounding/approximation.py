"""Running error analysis: arrays that carry a bound on each element's absolute error."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from flforensics.wire.model import Tensor


@dataclass(frozen=True)
class Precision:
    """The limits of the narrowest floating-point type that a computation may use."""

    # Twice the unit roundoff, so that it also covers the float64 arithmetic of the analysis.
    epsilon: float = float(np.finfo(np.float64).eps)
    underflow: float = float(np.finfo(np.float64).smallest_normal)
    overflow: float = float(np.finfo(np.float64).max)

    def narrow(self, dtypes: Iterable[np.dtype[Any]]) -> "Precision":
        """Return the lowest of this precision and those of `dtypes`."""
        result = self
        for dtype in {dtype for dtype in dtypes if dtype.kind in "fc"}:
            info = np.finfo(dtype)
            # A processor may flush subnormal numbers to zero. NumPy emulates float16 exactly.
            underflow = info.smallest_subnormal if dtype.itemsize == 2 else info.smallest_normal
            result = Precision(
                max(result.epsilon, float(info.eps) * (4 if dtype.kind == "c" else 1)),
                max(result.underflow, float(underflow)),
                min(result.overflow, float(info.max)),
            )
        return result

    def bound_relative_error(self, operation_count: float) -> float:
        """Return the relative error of `operation_count` consecutive roundings."""
        return float(np.expm1(operation_count * self.epsilon))


@dataclass(frozen=True)
class Approximation:
    """Any honest evaluation is within `error` of `value`. An error of NaN means infinity.

    Each operator propagates its operands' errors and adds the rounding of its result.
    """

    value: Any
    error: Any
    precision: Precision

    def _round(self, value: Tensor, error: Tensor) -> Self:
        magnitude = np.abs(value) + error
        error = error + magnitude * self.precision.epsilon + self.precision.underflow
        is_finite = magnitude * (1 + self.precision.epsilon) < self.precision.overflow
        return type(self)(value, np.where(is_finite, error, np.inf), self.precision)

    def _convert(self, operand: "Approximation | float") -> "Approximation":
        """NumPy rounds a Python scalar to the array's dtype."""
        if isinstance(operand, Approximation):
            return operand
        return self._round(np.array(operand, np.float64), np.zeros(()))

    def __add__(self, operand: "Approximation | float") -> Self:
        other = self._convert(operand)
        return self._round(self.value + other.value, self.error + other.error)

    def __sub__(self, operand: "Approximation | float") -> Self:
        other = self._convert(operand)
        return self._round(self.value - other.value, self.error + other.error)

    def __mul__(self, operand: "Approximation | float") -> Self:
        other = self._convert(operand)
        error = np.abs(self.value) * other.error + (np.abs(other.value) + other.error) * self.error
        return self._round(self.value * other.value, error)

    def __truediv__(self, operand: "Approximation | float") -> Self:
        other = self._convert(operand)
        quotient, min_divisor = self.value / other.value, np.abs(other.value) - other.error
        error = (self.error + np.abs(quotient) * other.error) / min_divisor
        return self._round(quotient, np.where(min_divisor > 0, error, np.inf))

    def take_square_root(self) -> Self:
        """Return the square root of a value that no evaluation makes negative."""
        root = np.sqrt(self.value)
        if np.iscomplexobj(root):  # discontinuous at the negative real axis
            return self._round(root, np.full(root.shape, np.inf))
        lower_root = np.sqrt(np.maximum(self.value - self.error, 0))
        return self._round(root, np.fmin(self.error / (root + lower_root), np.sqrt(self.error)))

    def take_sign(self) -> Self:
        """Return the sign, with an error of 2 where the operand's error includes 0."""
        is_certain = (np.abs(self.value) > self.error) & np.isrealobj(self.value)
        return type(self)(np.sign(self.value), np.where(is_certain, 0.0, 2.0), self.precision)

    def select(self, index: Tensor | slice) -> Self:
        """Return the elements at `index`."""
        return type(self)(self.value[index], self.error[index], self.precision)
