"""A world that a task describes."""

from typing import NamedTuple

from redink.domains.robot.simulator.skills import ANYONE, BrokenRule, World, mentions, name_of, words_of


class Layout(NamedTuple):
    """Names are spelled by `name_of`, but for those in `rooms` and `start`, which the program gets to see."""

    rooms: list[str]
    start: str
    objects: dict[str, list[str]]  # by room
    people: dict[str, list[str]]  # by room
    answers: dict[str, list[str]]  # by person, in turn; the last one repeats
    arrives: dict[str, int]  # by person or object: how many looks in its room miss it


class GivenWorld(World):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.start)
        self._layout = layout
        self._objects = {room: list(names) for room, names in layout.objects.items()}
        self._awaited = dict(layout.arrives)
        self._asked: dict[str, int] = {}

    def rooms(self) -> list[str]:
        return self._layout.rooms

    def find_room(self, text: str) -> str:
        name = name_of(text)
        for room in self._layout.rooms:
            if name_of(room) == name:
                return room
        raise BrokenRule(f"go_to {text!r}, which is not a room")

    def look_for(self, name: str) -> bool:
        found = False
        for match in {*self._people_called(name), *([name] if name in self._objects_here() else [])}:
            if self._awaited.get(match):
                self._awaited[match] -= 1
            else:
                found = True
        return found

    def ask(self, name: str, options: list[str]) -> tuple[str, str]:
        person = next((p for p in self._people_called(name) if not self._awaited.get(p)), None)
        if person is None:
            raise self.absent_person(name)
        answers = self._layout.answers.get(person)
        if not answers:
            return person, options[0]
        turn = self._asked.get(person, 0)
        self._asked[person] = turn + 1
        answer = answers[min(turn, len(answers) - 1)]
        fitting = [option for option in options if mentions(option, answer)]
        if not fitting:
            raise BrokenRule(f"ask without an option for {person.title()}'s answer, {answer!r}")
        return person, min(fitting, key=lambda option: len(words_of(option)))  # "tea" before "no tea"

    def take(self, name: str) -> None:
        if name not in self._objects_here() or self._awaited.get(name):
            if self._people_called(name):
                raise BrokenRule(f"pick {name.title()}, who is a person")
            raise self.absent_object(name)
        self._objects_here().remove(name)

    def put(self, name: str) -> None:
        self._objects_here().append(name)

    def _objects_here(self) -> list[str]:
        return self._objects.setdefault(name_of(self.room), [])

    def _people_called(self, name: str) -> list[str]:
        return [p for p in self._layout.people.get(name_of(self.room), ()) if name in (p, ANYONE)]
