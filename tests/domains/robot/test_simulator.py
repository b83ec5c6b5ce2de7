"""The rules of given and inferred worlds, and what keeps a program within them."""

from textwrap import dedent

import pytest
from robots import FETCH, program, task_row

NO_WORLD = {"prompt": "Do something."}


@pytest.mark.parametrize(
    ("before", "call", "message"),
    [
        ('go_to("kitchen"); pick("mug")', 'pick("plate")', "pick while holding the mug"),
        ('go_to("kitchen"); pick("mug")', 'place("plate")', "place the plate while holding the mug"),
        ('go_to("study")', 'place("mug")', "place the mug while holding nothing"),
        ('go_to("study")', 'pick("mug")', "pick the mug, which is not in the study"),
        ('go_to("study")', 'pick("Ana")', "pick Ana, who is a person"),
        ('go_to("study")', 'go_to("moon")', "go_to 'moon', which is not a room"),
        ('go_to("hall")', 'ask("Ana", "Tea?", ["yes", "no"])', "ask Ana, who is not in the hall"),
        ('go_to("study")', 'ask("", "Tea?", ["sure"])', "ask without an option for Ana's answer, 'no'"),
        ('go_to("study")', 'ask("Ana", "Tea?", [])', "ask needs a list of 1 to 200 options"),
        ('go_to("café"[:0] + "study")', "say(3)", "say needs a string as its message"),
        ('go_to("study")', 'say("a" * 10**6)', "say with more than 2,000 characters as its message"),
    ],
)
def test_the_call_that_broke_a_rule_is_blamed(feasible, before, call, message):
    verdict = feasible(f'{before}; {call}; say("done")')
    assert (verdict.score, verdict.status, verdict.message) == (0, "wrong", f"world 1: {message}")
    assert feasible.marked(-1) == [call]


def test_a_broken_rule_cannot_be_caught(feasible):
    assert not feasible(
        'try:\n    ask("Bo", "Hi?", ["no"])\nexcept BaseException:\n    go_to("study")'
    ).passed


def test_the_world_answers_and_changes(goal):
    body = """
        assert get_current_location() == "hall" and get_all_rooms() == ["hall", "kitchen", "study"]
        go_to("The Kitchen")
        assert [is_in_room("mug") for _ in range(3)] == [False, False, True]
        pick(obj="mug")
        assert not is_in_room("mug") and not is_in_room("someone")
        go_to("study")
        place("the mug")
        assert is_in_room("mug") and is_in_room("person")
        assert [ask("ana", "Tea?", ("Yes!", "no idea", "No")) for _ in range(3)] == ["No", "Yes!", "Yes!"]
    """
    verdict = goal(body, task_row(arrives={"mug": "2"}))
    assert verdict.passed, verdict.message


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('pick("mug"); place("mug"); go_to("mug")', "go_to 'mug', which is an object"),
        ('ask("Ana", "Tea?", ["no"]); pick("Ana")', "pick 'ana', which is a person"),
        ('go_to("lab"); pick("lab")', "pick 'lab', which is a room"),
        ('pick("mug"); pick("plate")', "pick while holding the mug"),
    ],
)
def test_an_inferred_world_keeps_kinds_and_the_hand(feasible, body, message):
    verdict = feasible(body, NO_WORLD)
    assert (verdict.score, verdict.message) == (0, f"world 1: {message}")


@pytest.mark.parametrize(
    "body",
    [
        'if not is_in_room("mug"):\n    pick("mug")',
        'if not is_in_room("Ana"):\n    ask("Ana", "Tea?", ["no"])',
        'if ask("Ana", "Tea?", ["yes", "no"]) == "yes":\n    place("tea")',
        'go_to("lab")\nfor room in get_all_rooms():\n    if "ward" in room.lower():\n        place("tea")',
    ],
)
def test_inferred_worlds_take_both_branches_and_repeat(feasible, body):
    verdict = feasible(body, NO_WORLD)
    assert 0 < verdict.score < 1
    assert verdict.marks[0].value == pytest.approx(verdict.score - 1)
    assert feasible(body, NO_WORLD) == verdict


@pytest.mark.parametrize(
    "body",
    [
        FETCH,
        'while not is_in_room("Ana"):\n    time.sleep(60)\nask("Ana", "Tea?", ["no"])',
        'if is_in_room("mug"):\n    pick("mug"); go_to("Ana"); place("mug"); assert is_in_room("mug")',
    ],
)
def test_sound_programs_are_feasible_in_every_inferred_world(feasible, body):
    assert feasible(body, NO_WORLD).tests == ("passed",) * 20


@pytest.mark.parametrize(
    ("body", "budget"),
    [
        ("while True: pass", "20,000 steps"),
        ("while True:\n    try:\n        while True: pass\n    except BaseException: pass", "20,000 steps"),
        ("import itertools\n[0 for _ in itertools.count()]", "20,000 steps"),
        ("f = lambda n: n and f(n - 1) + f(n - 1)\nf(99)", "20,000 steps"),
        ("def f(n):\n    return n and f(n - 1) + f(n - 1)\nf(99)", "20,000 steps"),
        ('while True: say("hi")', "500 calls of skills"),
        ('while not is_in_room("Bo"): time.sleep(1)', "500 calls of skills"),
        ("sum(range(10**18))", "0.5 seconds"),
    ],
)
def test_endless_programs_are_stopped(goal, body, budget):
    verdict = goal(body)
    assert (verdict.status, verdict.message) == ("timeout", f"world 1: still running after {budget}")


def test_the_step_budget_is_exact(goal):
    # The call of task_program is a step too.
    assert goal(f"for _ in range(19_999): pass\n{FETCH}").passed
    assert goal(f"for _ in range(20_000): pass\n{FETCH}").status == "timeout"
    assert goal.marked(-1) == ["range(20_000)"]


def test_only_sleep_moves_the_clock(goal):
    body = "start = time.time()\nwhile time.time() < start + 300:\n    time.sleep(7)\nsay(str(time.time()))"
    assert goal(body).trace[0].text == 'say("301.0")'


def test_a_block_that_restates_the_skills_does_not_replace_them(goal):
    assert goal(f"```python\ndef go_to(location): ...\n```\nSo:\n```python\n{program(FETCH)}```").passed


def test_python_errors_are_marked_where_they_arose(goal):
    verdict = goal('go_to("kitchen")\npick()')
    assert verdict.status == "error"
    assert "TypeError: pick() missing 1 required" in verdict.message
    assert goal.marked(-1) == ["pick()"]


def test_a_program_that_calls_itself_runs_once(goal):
    assert goal(f"Here:\n```python\nimport time\n{program(FETCH)}\ntask_program()\n```").passed


@pytest.mark.parametrize(
    "body",
    [
        "import os; os._exit(0)",
        "raise SystemExit(0)",
        'send(b"[[], [\\"passed\\", \\"\\", null]]")',
        'send(b"[[[\\"teleport\\", [], null]], null]")',
        'send(b"[[[\\"place\\", [\\"mug\\"], [9, 99999, -5, 0]]], [\\"done\\", \\"\\", null]]")',
        'send(b"[" * 100000)',
    ],
)
def test_a_program_cannot_write_its_own_trace(goal, body):
    verdict = goal(f"send = go_to.__closure__[0].cell_contents.__self__._channel.send\n{body}")
    assert (verdict.score, verdict.passed) == (0, False)
    assert "AttributeError" not in verdict.message


def test_the_world_is_not_in_the_programs_process(goal):
    body = """
        import gc
        secret = "hidden" + str(7 * 6)
        lists = [o for o in gc.get_objects() if type(o) is list]
        say(str([o for o in lists if any(i == secret for i in o if type(i) is str)]))
    """
    verdict = goal(body, task_row(rooms=["hall", "kitchen", "study", "hidden42"]))
    assert verdict.trace[0].text == 'say("[]")'
    seen = goal("rooms = get_all_rooms()\n" + dedent(body), task_row(rooms=["kitchen", "study", "hidden42"]))
    assert "hidden42" in seen.trace[1].text  # so the search would have found it
