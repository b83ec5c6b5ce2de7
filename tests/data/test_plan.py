"""No task that picks or reports a result is trained on."""

import json

import pytest

from redink import Config, InputError
from redink.data.plan import load_plan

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
    found = plan(
        str(shared_data / "mbpp/mbpp.jsonl"), eval={"test": str(shared_data / "mbppplus/MbppPlus.jsonl.gz")}
    )
    assert len(found.test) == 378
    assert not {f"Mbpp/{task.id}" for task in found.train[0][1]} & {task.id for task in found.test}
    assert len(found.train[0][1]) == 374 - 108
    assert "left 108 tasks out of training" in found.notes[0]
