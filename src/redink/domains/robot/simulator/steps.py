"""Making a program count its own steps, so that it is stopped at the same point on every machine."""

import ast
from types import CodeType

from redink.domains.robot.simulator.skills import ENTRY_POINT

FILE = "<program>"
STEP = "<step>"  # no identifier, so no name of the program's can hide it


def compile_counting(tree: ast.Module) -> CodeType:
    """Code that calls `STEP`, which must return True, in each loop and function. Changes `tree`."""
    for node in list(ast.walk(tree)):
        match node:
            case ast.While(test=head) | ast.For(iter=head) | ast.AsyncFor(iter=head):
                node.body.insert(0, ast.copy_location(ast.Expr(_step(head)), head))
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                node.body.insert(0, ast.copy_location(ast.Expr(_step(node.body[0])), node.body[0]))
            case ast.comprehension():
                node.ifs.insert(0, _step(node.iter))
            case ast.Lambda():
                node.body = ast.copy_location(ast.BoolOp(ast.And(), [_step(node), node.body]), node)
    return compile(tree, FILE, "exec", dont_inherit=True)


def without_own_call(tree: ast.Module) -> ast.Module:
    """Models often end with `task_program()`, which would do the task twice."""
    return ast.Module([statement for statement in tree.body if not _calls_entry_point(statement)], [])


def _calls_entry_point(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Name(name))):
            return name == ENTRY_POINT
    return False


def _step(place: ast.AST) -> ast.Call:
    return ast.copy_location(ast.Call(ast.copy_location(ast.Name(STEP, ast.Load()), place), [], []), place)
