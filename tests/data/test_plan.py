"""No task that picks or reports a result is trained on."""

import json

import pyarrow
import pyarrow.parquet
import pytest
import yaml

from redink import Config, InputError
from redink.core.records import Attempt
from redink.data.plan import load_plan, select_tasks
from redink.recipes import as_it_began, load_recipe
from redink.verifiers.rubric import Rubric

AUTO = {"data": "auto", "test": "auto"}


def write(path, numbers, **columns):
    path.write_text("".join(json.dumps({"prompt": f"task {n}", **columns}) + "\n" for n in numbers))
    return str(path)


def plan(data, **keys):
    return load_plan(Config(model="unused", data=data, **keys))


def prompts(tasks):
    return {task.prompt for task in tasks}


def test_without_evaluation_everything_is_trained_on(tmp_path):
    found = plan([write(tmp_path / "a.jsonl", range(30)), {"source": str(tmp_path / "a.jsonl"), "weight": 3}])
    assert [(weight, len(tasks)) for weight, tasks in found.train] == [(1, 30), (3, 30)]
    assert found.valid == found.test == found.notes == []


def test_held_out_tasks_do_not_depend_on_the_order_of_rows(tmp_path):
    first = plan(write(tmp_path / "a.jsonl", range(100)), eval=AUTO)
    second = plan(write(tmp_path / "b.jsonl", reversed(range(100))), eval=AUTO, seed=5)
    parts = [prompts(first.train[0][1]), prompts(first.valid), prompts(first.test)]
    assert [len(part) for part in parts] == [80, 10, 10]
    assert len(set().union(*parts)) == 100
    assert [prompts(second.valid), prompts(second.test)] == parts[1:]


def test_a_few_tasks_are_all_kept_for_training(tmp_path):
    found = plan(write(tmp_path / "a.jsonl", range(5)), eval=AUTO)
    assert (len(found.train[0][1]), found.test) == (5, [])
    assert "too few to spare" in found.notes[0]


def test_overlap_is_found_by_content_not_by_id(tmp_path):
    found = plan(
        write(tmp_path / "a.jsonl", range(10)), eval={"test": write(tmp_path / "b.jsonl", range(7, 12))}
    )
    assert prompts(found.train[0][1]) == {f"task {n}" for n in range(7)}
    assert "left 3 tasks out of training" in found.notes[0]


def test_overlap_is_found_however_the_text_is_stored(tmp_path):
    asked = {"prompt": [{"role": "user", "content": [{"type": "text", "text": "task cafe\u0301"}]}]}
    found = plan(
        write(tmp_path / "a.jsonl", ["caf\xe9", 1]), eval={"test": write(tmp_path / "b.jsonl", [0], **asked)}
    )
    assert prompts(found.train[0][1]) == {"task 1"}


def test_no_test_task_helps_to_pick_the_checkpoint(tmp_path):
    held_out = {"data": write(tmp_path / "v.jsonl", [2, 3]), "test": write(tmp_path / "t.jsonl", [3, 4])}
    found = plan(write(tmp_path / "a.jsonl", range(4)), eval=held_out)
    assert [prompts(tasks) for tasks in (found.train[0][1], found.valid, found.test)] == [
        {"task 0", "task 1"},
        {"task 2"},
        {"task 3", "task 4"},
    ]


def test_evaluating_on_the_training_tasks_is_refused(tmp_path):
    path = write(tmp_path / "a.jsonl", range(10))
    with pytest.raises(InputError, match="every training task"):
        plan(path, eval={"test": path})


def test_mbpp_uses_its_published_splits(shared_data):
    found = plan(str(shared_data / "mbpp/mbpp.jsonl"), eval=AUTO)
    assert {int(task.id) for task in found.valid} == set(range(511, 601))
    assert {int(task.id) for task in found.test} == set(range(11, 511))
    assert {int(task.id) for task in found.train[0][1]} <= set(range(601, 975))


def test_the_108_tasks_of_mbpp_plus_are_left_out_of_mbpps_train_split(shared_data):
    data, test = str(shared_data / "mbpp/mbpp.jsonl"), str(shared_data / "mbppplus/MbppPlus.jsonl.gz")
    found = select_tasks(Config(model="unused", data=data, eval={"test": test}))
    assert len(found.test) == 378
    assert not {f"Mbpp/{task.id}" for task in found.train[0][1]} & {task.id for task in found.test}
    assert len(found.train[0][1]) == 374 - 108
    assert "left 108 tasks out of training" in found.notes[0]


def write_rows(path, rows):
    path.write_text(
        "".join(json.dumps({"id": name, "prompt": name} | row) + "\n" for name, row in rows.items())
    )
    return str(path)


def trained(found):
    return [task for _, tasks in found.train for task in tasks]


def verdict_of(config, answer):
    tasks = trained(load_plan(config))
    with Rubric(config.rewards, config.sandbox, tasks) as rubric:
        return rubric.grade([Attempt(task=tasks[0], answer=answer)])[0].verdict


ONE_WORKER = {"workers": 1}
CALL = ["assert f(1) == 1"]
SOUND = {
    "plain": {"tests": CALL},
    "imports": {"tests": ["import math\nassert f(1) == math.floor(1.5)"], "setup": "open('x', 'w').close()"},
    "setup uses the answer": {"tests": ["assert made == 1"], "setup": "made = f(1)"},
    "optional": {"tests": ["try:\n    import absent_a\nexcept ImportError:\n    assert f(1) == 1"]},
    "made": {"tests": ["import sys\nsys.modules['made_b'] = sys\nimport made_b\nassert f(1)"]},
    "of the answer": {"tests": ["from solution import f\ndef test_f(): assert f(1)"]},
    "reference's class": {
        "inputs": [[1]],
        "entry_point": "f",
        "solution": "class Solution:\n    def f(self, x): return x",
    },
    "reference": {"inputs": [[1]], "entry_point": "f", "solution": "def f(x): return x"},
    "starter's import": {"tests": CALL, "starter": "import absent_f\ndef f(x):", "entry_point": "f"},
}
BROKEN = {
    "missing file": {"tests": CALL, "setup": "table = open('absent.csv').read()"},
    "exits": {"tests": CALL, "setup": "raise SystemExit"},
    "setup's import": {"tests": ["assert made"], "setup": "import absent_d\nmade = f(1)"},
    "test's import": {"tests": [*CALL, "def test_f():\n    from math import absent\n    assert f(1)"]},
    "check's import": {"check": "def check(g):\n    import absent_e\n    assert g(1)", "entry_point": "f"},
    "borrowed": {"tests": ["assert f(1) == ab.one"], "solution": "import absent_g as ab\ndef f(x): return x"},
    "idle reference": {"inputs": [[1]], "entry_point": "f", "solution": "def f(x): pass"},
    "kills": {"tests": CALL, "setup": "import os\nos._exit(1)"},
    "bad reference": {"inputs": [[1], [0]], "entry_point": "f", "solution": "def f(x): return 1 // x"},
}


def test_exactly_the_tasks_on_which_a_right_answer_is_a_fault_are_left_out(tmp_path):
    config = Config(model="unused", data=write_rows(tmp_path / "t.jsonl", SOUND | BROKEN), sandbox=ONE_WORKER)
    found, tasks = load_plan(config), trained(select_tasks(config))
    assert [task.id for task in trained(found)] == list(SOUND)
    assert len(found.left_out) == len(BROKEN) and "FileNotFoundError" in found.notes[0]
    with Rubric({}, config.sandbox, tasks) as rubric:
        graded = rubric.grade([Attempt(task=task, answer="def f(x): return x") for task in tasks])
    assert [g.verdict.status for g in graded] == ["passed"] * len(SOUND) + ["fault"] * len(BROKEN)


def test_a_set_of_nothing_but_broken_tasks_is_refused(tmp_path):
    data = write_rows(tmp_path / "t.jsonl", {id: {"tests": CALL, "setup": "1 / 0"} for id in "abcd"})
    with pytest.raises(InputError, match=r"no task is left for training: there are 4 .*ZeroDivisionError"):
        plan(data, sandbox=ONE_WORKER)


@pytest.mark.parametrize(
    "keys", [{"algorithm": "sft"}, {"rewards": {"tests": "mine.py:f"}}, {"unchecked": ["tests"]}]
)
def test_tests_that_will_not_run_cost_no_task(tmp_path, keys):
    assert len(trained(plan(write_rows(tmp_path / "t.jsonl", BROKEN), **keys))) == len(BROKEN)


def test_an_example_that_the_template_shows_earns_nothing(tmp_path):
    data = write_rows(
        tmp_path / "t.jsonl", {"t": {"tests": [*CALL, "assert f(2) == 2"], "hint": "f(1) is 1"}}
    )
    recipe = {"model": "unused", "data": data, "rewards": {"tests": 1}, "sandbox": ONE_WORKER}
    assert verdict_of(load_recipe(recipe), "def f(x): return 1").score == 0.5
    assert (
        verdict_of(load_recipe(recipe, ["prompt.template={prompt} {hint}"]), "def f(x): return 1").score == 0
    )


def test_a_check_that_is_switched_off_stays_off_until_it_is_named_again(tmp_path):
    rows = {"sql": {"tests": ["SELECT 1;"]}, "cases": {"tests": [{"in": 1}]}, "none": {"check": ""}}
    keys = {"data": write_rows(tmp_path / "t.jsonl", rows), "rewards": {"mine": lambda task, answer: True}}
    config = load_recipe("python", ["rewards.tests=null", "eval=null"], **keys)
    assert [task.data.get("tests") for task in trained(load_plan(config))] == [
        ["SELECT 1;"],
        [{"in": 1}],
        None,
    ]
    assert verdict_of(config, "SELECT 2;").passed is True
    stored = config.model_dump()
    assert load_recipe(stored).unchecked == ["tests"]
    assert load_recipe(stored, ["rewards.tests=0"]).unchecked == []


def test_a_run_stored_before_the_second_reader_keeps_its_tasks_and_prompts(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    write(folder / "dev_tools_train.jsonl", [1])
    write(folder / "sums_train.jsonl", [2])
    (tmp_path / "t.txt").write_text("A title, prompt\nSay a, b\n")
    pyarrow.parquet.write_table(
        pyarrow.table({"prompt": pyarrow.array(['"c"'], pyarrow.json_())}), tmp_path / "t.parquet"
    )
    broken = write_rows(tmp_path / "t.jsonl", dict.fromkeys("de", BROKEN["exits"]))
    data = [str(folder), str(tmp_path / "t.txt"), str(tmp_path / "t.parquet"), broken]
    values = Config(model="unused", data=data, prompt={"system": "Be brief."}).model_dump()
    assert as_it_began(load_recipe(values)) == {}
    del values["prompt"]["frame_messages"]
    for source in values["data"]:
        del source["reader"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(values))
    config = load_recipe(tmp_path / "config.yaml", **as_it_began(load_recipe(tmp_path / "config.yaml")))
    assert [task.prompt for task in trained(load_plan(config))] == ["task 2", "b", '"c"', "d", "e"]
    assert not config.prompt.frame_messages
