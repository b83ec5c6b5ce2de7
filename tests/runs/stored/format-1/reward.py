from redink import Mark, Verdict


def short(task, answer):
    marks = [Mark(start=1, end=2, value=-1, message="one is enough")] * (len(answer) > 1)
    return Verdict(score=1 / (1 + len(answer.encode())), marks=marks)
