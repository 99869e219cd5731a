"""A kernel as a Python function. In Triton `and`, `or` and `not` work element by element, unlike in its interpreter."""

import ast
import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter


def _logical(is_and: bool, left: Any, later: Callable[[], Any]) -> Any:
    """A constant decides at once, or drops out."""
    if not isinstance(left, tl.tensor):
        return later() if bool(left) == is_and else left
    if not isinstance(right := later(), tl.tensor):
        return left if bool(right) == is_and else right
    return left.logical_and(right) if is_and else left.logical_or(right)


def _negated(value: Any) -> Any:
    return value.__not__() if isinstance(value, tl.tensor) else not value


def _call(function: Callable[..., Any], *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(function.__name__, ast.Load()), list(arguments), [])


class _Transformer(interpreter.ASTTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        is_and, nothing = ast.Constant(isinstance(node.op, ast.And)), ast.arguments([], [], None, [], [], None, [])
        values: list[ast.expr] = [self.visit(value) for value in node.values]
        return functools.reduce(lambda left, right: _call(_logical, is_and, left, ast.Lambda(nothing, right)), values)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return _call(_negated, self.visit(node.operand)) if isinstance(node.op, ast.Not) else self.generic_visit(node)


class _Rewriter(interpreter.FunctionRewriter):
    ast_transformer = _Transformer()


@functools.cache
def interpreted(function: Callable[..., Any]) -> Callable[..., Any]:
    function.__globals__.update({helper.__name__: helper for helper in (_logical, _negated)})
    rewritten: Callable[..., Any] = _Rewriter(function).rewrite_ast()
    return rewritten
