"""Robot tasks for the tests, and a small benchmark of our own in RoboEval's layout."""

from textwrap import dedent, indent

WORLD = {
    "rooms": ["hall", "kitchen", "study"],
    "objects": {"kitchen": ["mug", "plate"]},
    "people": {"study": ["Ana"]},
    "answers": {"Ana": ["no", "yes"]},
}
FETCH = 'go_to("kitchen")\npick("mug")\ngo_to("study")\nplace("mug")'


def program(body):
    return "def task_program():\n" + indent(dedent(body).strip(), "    ") + "\n"


def task_row(*goal, **world):
    goal = goal or ['go_to "kitchen" then pick "mug" then go_to "study" then place "mug" in "study"']
    return {"id": "errand", "prompt": "Take the mug to Ana.", "worlds": [WORLD | world], "goal": list(goal)}


_CHECKOUT = {
    "misc/benchmark_utils.py": "",
    "benchmark/rtl.py": 'SPECIAL_DELIM = "<>"',
    "benchmark/simple_tracer.py": """
        import re
        from benchmark.rtl import SPECIAL_DELIM
        from misc.utils import anything

        def code_replace(text):
            return re.sub(r"\\b(go_to|say|get_all_rooms)\\(", r"robot.\\1(", text) + "\\ntask_program()"

        def construct_trace_element_from_str(text):
            events = []
            for fields in (line.split(SPECIAL_DELIM) for line in text.splitlines()):
                if len(fields) != 3:
                    break
                events.append(fields[0] + " " + fields[1])
            return events
    """,
    "benchmark/simulator.py": """
        class Robot:
            def __init__(self, rooms):
                self.rooms = rooms

            def get_all_rooms(self):
                return self.rooms

            def go_to(self, room):
                if room not in self.rooms:
                    raise Exception("RobotLost")
                print(f"go<>{room}<>")

            def say(self, words):
                print(f"say<>{words}<>")
    """,
    "benchmark/tasks/Bell.py": """
        prompts = ["Ring in the tower.", "Go up the tower and ring."]
        rang = lambda events: events[:2] == ["go tower", "say ding"]
        tests = [{"state": rooms, "test": rang, "timeout": False} for rooms in (["tower", "yard"], ["tower"])]
    """,
    "benchmark/tasks/Watch.py": """
        prompts = ["Stand guard in the yard."]
        tests = [{"state": ["yard"], "test": lambda events: events[0] == "go yard", "timeout": True}]
    """,
}


def make_checkout(folder):
    for name, text in _CHECKOUT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text))
    return folder
