"""A reward that marks what it dislikes: rewards.quiet.use=examples/marking_reward.py:no_prints"""

import re

from redink import Mark, Task, Verdict


def no_prints(task: Task, answer: str) -> Verdict:
    calls = re.finditer(r"\bprint\(.*\)", answer)
    marks = [Mark(start=c.start(), end=c.end(), value=-1, message="return it instead") for c in calls]
    return Verdict(score=float("return" in answer and not marks), marks=marks)
