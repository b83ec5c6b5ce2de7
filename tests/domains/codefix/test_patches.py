"""Patches, and the text that stands for an action."""

import difflib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from redink.domains.codefix.actions import read_action
from redink.domains.codefix.patches import MAX_CHARS, PatchError, apply_patch

CODE = "def f(xs):\n    n = 0\n\n    for x in xs:\n        if x > 10:\n            n += 1\n    return n\n"
FIXED = CODE.replace("x > 10", "x >= 10")
CHANGE = "-        if x > 10:\n+        if x >= 10:\n"
DIFF = f"--- a/f.py\n+++ b/f.py\n@@ -4,3 +4,3 @@\n     for x in xs:\n{CHANGE}             n += 1\n"


def block(old, new):
    return f"<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n"


@pytest.mark.parametrize(
    "patch",
    [
        DIFF,
        DIFF.replace("-4,3 +4,3", "-90,1 +7,12"),
        DIFF.replace("\n", "\r\n"),
        f"diff --git a/f.py b/f.py\nindex 1a2b..3c4d 100644\n{DIFF}\\ No newline at end of file\n",
        f"@@ ... @@\n{CHANGE}",
        CHANGE,
        "-if x > 10:\n+if x >= 10:",
        f"@@\ndef f(xs):\n    n = 0\n    for x in xs:\n{CHANGE}",  # no signs, and no blank line
        block("        if x > 10:", "        if x >= 10:"),
        block("if x > 10:\n    n += 1", "if x >= 10:\n    n += 1"),
        block("x > 10", "x >= 10"),
        block("10", "11") + "and then\n" + block("> 11", ">= 10"),
        "> => >=",
        "if x > 10: => if x >= 10:",
        "10 => 11\n> 11 => >= 10\n",
        FIXED,
        FIXED.replace("\n", "\r\n").rstrip(),
    ],
)
def test_each_form_gives_the_same_program(patch):
    assert apply_patch(CODE, patch, "f").chars == FIXED


@pytest.mark.parametrize(
    ("patch", "reason", "blamed"),
    [
        (" \n", "it is empty", []),
        (CODE, "it changes nothing", []),
        ("I cannot find the bug.", "nor a whole file that defines f", []),
        ("def g(): pass", "nor a whole file that defines f", []),
        ("x > 1 => x >= 1", "the code has no `x > 1`", ["x > 1"]),
        ("n => m", "`n` is in 3 places", ["n"]),
        ("10 => 11\nwhile => if", "the code has no `while`", ["while"]),
        (DIFF.replace("in xs", "in ys"), "the code has no `for x in ys:`", ["    for x in ys:"]),
        (block("return n\nn = 0", "pass"), "do not follow each other", ["return n", "n = 0"]),
        (block("", "pass"), "no text to search for", []),
        ("<<<<<<< SEARCH\nn = 0\n=======\nn = 1", "lacks its >>>>>>> REPLACE", []),
        ("<<<<<<< SEARCH\nn = 0\n>>>>>>> REPLACE", "in this order", [">>>>>>> REPLACE"]),
        ("@@ -1 +1 @@\n def f(xs):", "no line that starts with", []),
        ("@@ -50,0 +51 @@\n+pass", "to say where", []),
        (DIFF.replace("b/f.py", "b/test_f.py"), "no test or other file", ["+++ b/test_f.py"]),
        (DIFF + DIFF.replace("f.py", "g.py"), "no test or other file", ["--- a/g.py", "+++ b/g.py"]),
        pytest.param("0 => 0\n" * 101, "over the limit of 100", [], id="edits"),
        pytest.param("#" * (MAX_CHARS + 1), "over the limit of 50,000", [], id="patch"),
        pytest.param("10 => " + "1" * (MAX_CHARS - 10), "the program would be longer", [], id="program"),
    ],
)
def test_a_patch_that_does_not_apply_says_why_and_where(patch, reason, blamed):
    with pytest.raises(PatchError) as raised:
        apply_patch(CODE, patch, "f")
    assert reason in str(raised.value)
    assert [patch[mark.start : mark.end] for mark in raised.value.marks] == blamed


def test_line_numbers_choose_between_equal_places_and_nothing_else_does():
    code = "a = 1\nb = 2\nb = 2\nb = 2\na = 1\n"
    assert apply_patch(code, "@@ -9 +9 @@\n-a = 1\n+a = 3").chars == code[:-2] + "3\n"
    for header in ("@@", "@@ -3 +3 @@"):
        with pytest.raises(PatchError, match="is in 2 places"):
            apply_patch(code, f"{header}\n-a = 1\n+a = 3")


def test_added_lines_take_the_codes_tabs():
    assert apply_patch("if a:\n\tb\n", "-b\n+c\n+d").chars == "if a:\n\tc\n\td\n"


LINES = st.lists(st.sampled_from(["a", "b", "    a", "    c", "d = 1", "- e"]), min_size=1, max_size=14)


@given(LINES, LINES, st.integers(0, 3))
def test_a_true_diff_always_gives_its_target(old, new, context):
    diff = "\n".join(difflib.unified_diff(old, new, "a", "b", n=context, lineterm=""))
    if "\n".join(old).strip() != "\n".join(new).strip():
        assert apply_patch("\n".join(old), diff).chars == "\n".join(new) + "\n"


PIECES = [
    *DIFF.split("\n"),
    *block("n", "").split("\n"),
    "```",
    " => ",
    "n = 0",
    "+",
    "-",
    "\r",
    "\ud800",
    "{",
]


@given(st.lists(st.sampled_from(PIECES), max_size=8), st.sampled_from(["\n", ""]))
def test_any_text_is_applied_or_refused_and_its_origins_are_true(pieces, joint):
    text = joint.join(pieces)
    try:
        action, start = read_action(text, "f")
        patched = apply_patch(CODE, action.payload, "f")
    except (ValueError, PatchError) as error:
        assert isinstance(error, PatchError) or "no action" in str(error)
    else:
        assert all(
            at < 0 or text[start + at] == c for c, at in zip(patched.chars, patched.origins, strict=True)
        )


@pytest.mark.parametrize(
    "text",
    [
        FIXED,
        f"Here it is:\n```python\n{FIXED}```\nIt gives:\n```\nf([10]) => 1\n```\n```\n-1\n```",
        f"```python\n{FIXED}",
        f"The change:\n```diff\n{DIFF}```\nThat is all.",
        f"<think>\nrun_tests, or 0 => 1?\n</think>\n{DIFF}",
        f"```\n{block('10', '11')}```\n```\n{block('> 11', '>= 10')}```",
        "apply_patch\n> => >=",
        "```python\n> => >=\n```",
        '{"type": "apply_patch", "payload": "> => >="}',
        f'```json\n{{"type": "apply_patch", "payload": "{DIFF}"}}\n```',
    ],
)
def test_a_patch_is_found_in_a_turn(text):
    action, _ = read_action(text, "f")
    assert action.type == "apply_patch"
    assert apply_patch(CODE, action.payload, "f").chars == FIXED


@pytest.mark.parametrize("text", ["run_tests", " Run tests.\n", "`run_tests()`", '{"type": "run_tests"}'])
def test_a_command_is_found_in_a_turn(text):
    assert read_action(text, "f")[0].type == "run_tests"


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("", "OLD => NEW"),
        ("I would run_tests, but not today.", "OLD => NEW"),
        ('{"type": "submit"}', "type: Input should be 'apply_patch'"),
        ('{"type": "apply_patch", "patch": "x"}', "patch: Extra inputs"),
        ('{"type": "apply_patch", "payload": "x', "Unterminated string"),
    ],
)
def test_other_text_is_no_action(text, hint):
    with pytest.raises(ValueError, match=hint):
        read_action(text, "f")
