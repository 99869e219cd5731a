"""Calling an adapter's script with no function in between, and with names that do not clash with its own."""

import ast
import symtable
from collections.abc import Iterator, Sequence


def global_names(source: str) -> set[str]:
    """Those that it binds at its top, or reads from there."""

    def names(table: symtable.SymbolTable) -> Iterator[str]:
        yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global())
        for child in table.get_children():
            yield from names(child)

    try:
        return set(names(symtable.symtable(source, "repro.py", "exec")))
    except SyntaxError:  # running the script will say so
        return set()


def without_run(body: str) -> tuple[str, str]:
    """The body, and an expression in `inputs` for the results. A last `run` that only returns one is left out."""
    head, found, value = body.rstrip().rpartition("def run(inputs):\n    return ")
    is_plain = found and head[-1:] in "\n" and "\n" not in value and "lambda" not in value
    if is_plain and (names := global_names(f"{head}({value}\n)")) and "run" not in names:
        return head, value
    return body, "run(inputs)"


def own_names(expression: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(f"({expression}\n)")) if isinstance(node, ast.Name)}


def applied(function: str) -> str:
    """An expression in `inputs`, from one for a function of them."""
    head, found, value = function.partition("lambda inputs: ")
    return value if found and not head else f"({function})(inputs)"


def given(expression: str, names: Sequence[str]) -> str:
    """With these names in place of `inputs`, and in brackets if `[0]` would bind too tightly."""
    arguments = [ast.Name(name) for name in names]

    def is_inputs(node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id == "inputs"

    class Substitution(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.List(list(arguments)) if is_inputs(node) else node

        def visit_Starred(self, node: ast.Starred) -> ast.AST | Sequence[ast.AST]:
            return arguments if is_inputs(node.value) else self.generic_visit(node)

        def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
            place = node.slice.value if isinstance(node.slice, ast.Constant) else None
            if is_inputs(node.value) and isinstance(place, int) and place < len(arguments):
                return arguments[place]
            return self.generic_visit(node)

    tree = Substitution().visit(ast.parse(f"({expression}\n)", mode="eval")).body
    return ast.unparse(tree) if isinstance(tree, ast.Call | ast.List | ast.ListComp) else f"({ast.unparse(tree)})"
