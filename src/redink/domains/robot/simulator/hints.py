"""What a program expects rooms to be called. Without such rooms, its branches would never run."""

import ast

_MAX_WORDS = 8


def room_words(tree: ast.Module) -> list[str]:
    """The strings that a room's name is tested against, as "office" is in `"office" in room`."""
    nodes = list(ast.walk(tree))
    rooms = _names_that_hold_rooms(nodes)
    words = []
    for node in nodes:
        match node:
            case ast.Compare(left, [ast.In() | ast.NotIn() | ast.Eq() | ast.NotEq()], [right]):
                sides = [(left, right), (right, left)]
            case ast.Call(ast.Attribute(name, "startswith" | "endswith"), [text]):
                sides = [(name, text)]
            case _:
                continue
        for name, text in sides:
            if _uses(name, rooms) and isinstance(text, ast.Constant) and isinstance(text.value, str):
                words.append(text.value)
    return sorted({word for word in words if word.strip()})[:_MAX_WORDS]


def _names_that_hold_rooms(nodes: list[ast.AST]) -> set[str]:
    bindings: list[tuple[ast.expr, ast.expr]] = []
    for node in nodes:
        match node:
            case ast.Assign([target], ast.Call(ast.Name("ask" | "is_in_room"))):
                pass  # `ask(room, ...)` gives no room
            case ast.Assign([target], value) | ast.For(target, value) | ast.comprehension(target, value):
                bindings.append((target, value))
    names = {"get_all_rooms"}
    for _ in range(3):  # rooms = get_all_rooms(); offices = [...]; for office in offices
        for target, value in bindings:
            if _uses(value, names):
                names |= {node.id for node in ast.walk(target) if isinstance(node, ast.Name)}
    return names


def _uses(expression: ast.expr, names: set[str]) -> bool:
    return any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(expression))
