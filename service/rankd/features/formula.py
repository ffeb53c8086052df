"""The score formula, which combines a multi-task model's heads into one ranking score."""

import ast
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankd.errors import suggest

_Term = Callable[[NDArray[np.float64]], Any]

_OPERATORS = {ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide, ast.Pow: np.power}
_FUNCTIONS = {"log": np.log, "exp": np.exp, "sqrt": np.sqrt, "min": np.minimum, "max": np.maximum}
_MAX_CHARACTERS = 300
_MAX_SCORE = float(np.finfo(np.float32).max)


class Formula:
    """A compiled formula, such as "click * 0.1 + purchase". Without a text, the score is the main head.

    A text that cannot be read raises ValueError.
    """

    def __init__(self, text: str | None, heads: Sequence[str]) -> None:
        self._heads = list(heads)
        self._term: _Term | None = None
        # A reply or a file of scores also gives each head, unless the score is simply the only head.
        self.reported_heads = self._heads if len(self._heads) > 1 or text is not None else []
        if text is not None:
            if len(text) > _MAX_CHARACTERS:
                raise ValueError(f"a formula has at most {_MAX_CHARACTERS} characters.")
            try:
                self._term = self._compile(ast.parse(text.strip(), mode="eval").body)
            except SyntaxError as error:
                raise ValueError(f"{error.msg}.") from None

    def __call__(self, heads: NDArray[np.float32]) -> NDArray[np.float32]:
        """Scores […] from heads […, H]. An undefined result, such as the root of a negative number, ranks last."""
        if self._term is None:
            return heads[..., 0]
        with np.errstate(all="ignore"):
            scores = self._term(heads.astype(np.float64)) + np.zeros(heads.shape[:-1])
        return np.asarray(np.nan_to_num(scores, nan=-_MAX_SCORE).clip(-_MAX_SCORE, _MAX_SCORE), np.float32)

    def _compile(self, node: ast.expr) -> _Term:
        match node:
            case ast.Constant(int(value) | float(value)):
                return lambda _: float(value)
            case ast.Name(name) if name in self._heads:
                index = self._heads.index(name)
                return lambda heads: heads[..., index]
            case ast.Name(name):
                raise ValueError(f'there is no label "{name}"; {suggest(name, self._heads)}')
            case ast.UnaryOp(ast.USub(), operand):
                return self._call(np.negative, [operand])
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return self._call(_OPERATORS[type(operator)], [left, right])
            case ast.Call(ast.Name(name), arguments, []) if (
                name in _FUNCTIONS and len(arguments) == _FUNCTIONS[name].nin
            ):
                return self._call(_FUNCTIONS[name], arguments)
        allowed = "labels, numbers, + - * / **, log(x), exp(x), sqrt(x), min(x, y) and max(x, y)"
        raise ValueError(f'"{ast.unparse(node)}" cannot be in a formula, which takes {allowed}.')

    def _call(self, function: np.ufunc, arguments: Sequence[ast.expr]) -> _Term:
        terms = list(map(self._compile, arguments))
        return lambda heads: function(*(term(heads) for term in terms))
