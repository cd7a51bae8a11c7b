"""The mutants that mutmut makes of a module, applied to the functions of a running process."""

import ast
import gc
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType

import libcst as cst
from mutmut.mutation.file_mutation import Mutation, create_mutations


@dataclass
class Mutant:
    path: Path
    owner: str | None  # the class of a method
    function_lines: range
    lines: range  # of the statement that it changes
    module: cst.Module
    mutation: Mutation

    @property
    def name(self) -> str:
        function = self.mutation.contained_by_top_level_function.name.value
        return f"{self.owner}.{function}" if self.owner else function

    def __str__(self) -> str:
        nodes = (self.mutation.original_node, self.mutation.mutated_node)
        old, new = (" ".join(self.module.code_for_node(node).split()) for node in nodes)
        return f"{self.path.parent.name}/{self.path.name} {self.name}: {old} -> {new}"

    def apply(self, functions: list[FunctionType]) -> None:
        """Change the function, and the closures that it has already made."""
        mutation = self.mutation
        changed = mutation.contained_by_top_level_function.deep_replace(
            mutation.original_node, mutation.mutated_node
        )
        source = self.module.code_for_node(changed)
        tree = ast.parse(
            f"class {self.owner}:\n{textwrap.indent(source, ' ')}" if self.owner else source
        )
        arguments = next(node for node in ast.walk(tree) if isinstance(node, ast.arguments))
        codes = list(_codes(compile(tree, self.path, "exec")))
        for function in functions:
            own = function.__code__
            same = [code for code in codes if code.co_qualname == own.co_qualname]
            if len(same) == 1 and same[0].co_freevars == own.co_freevars:
                function.__code__ = same[0]
            if own.co_qualname == self.name:
                defaults = map(ast.unparse, arguments.defaults)
                function.__defaults__ = tuple(eval(text, function.__globals__) for text in defaults)


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)


def living_functions() -> dict[Path, list[FunctionType]]:
    found: dict[Path, list[FunctionType]] = {}
    for thing in gc.get_objects():
        if type(thing) is FunctionType:
            found.setdefault(Path(thing.__code__.co_filename), []).append(thing)
    return found


def mutants_of(path: Path) -> Iterator[Mutant]:
    source = path.read_text()
    module, mutations, _, _ = create_mutations(str(path), source)
    statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    for mutation in mutations:
        # Like mutmut, leave out what is in no function.
        if isinstance(mutation.contained_by_top_level_function, cst.FunctionDef):
            line = mutation.source_span.start_line
            around = [node for node in statements if node.lineno <= line <= node.end_lineno]
            owner = around[0].name if isinstance(around[0], ast.ClassDef) else None
            spans = [range(node.lineno, node.end_lineno + 1) for node in around]
            yield Mutant(path, owner, spans[bool(owner)], spans[-1], module, mutation)
