"""Tasks that go through rooms which the instruction does not name, and which differ from world to world."""

from redink.domains.robot.suite.parts import (
    PEOPLE,
    Scene,
    Words,
    ask,
    carry,
    each,
    form,
    forms_in,
    look,
    no_number_but,
    say,
)


@form(
    "patrol",
    1,
    'Go to every room and say "{message}".',
    'Announce "{message}" in all the rooms.',
    'Make a round of the building, saying "{message}" in each room.',
    code="""
    for room in get_all_rooms():
        go_to(room)
        say("{message}")
    """,
    cases=(0, 2),
)
def every_room(w: Words, extra: int) -> Scene:
    rooms = w.of_kind(extra)
    return Scene([each([say(w.message, room) for room in (*w.named, *rooms)])], rooms=rooms)


@form(
    "patrol",
    2,
    'Say "{message}" in every {kind}, and nowhere else.',
    'Visit each room that has "{kind}" in its name, and announce "{message}" only there.',
    'Every {kind} should hear "{message}". The other rooms should not.',
    code="""
    for room in get_all_rooms():
        if "{kind}" in room:
            go_to(room)
            say("{message}")
    """,
    cases=(1, 3),
)
def every_kind(w: Words, count: int) -> Scene:
    rooms = w.of_kind(count)
    elsewhere = say(w.message, "|".join(w.named))
    return Scene([each([say(w.message, room) for room in rooms])], [f"never {elsewhere}"], rooms)


@form(
    "patrol",
    2,
    'Go through all the rooms, and say "{message}" in those that have a {obj}.',
    'Check every room for a {obj}. Wherever there is one, say "{message}".',
    'Announce "{message}" in each room with a {obj}, and in no other.',
    code="""
    for room in get_all_rooms():
        go_to(room)
        if is_in_room("{obj}"):
            say("{message}")
    """,
    cases=(1, 3),
)
def wherever(w: Words, count: int) -> Scene:
    rooms = w.of_kind(count)
    steps = each([event for room in rooms for event in (look(w.obj, room), say(w.message, room))])
    elsewhere = say(w.message, "|".join(w.named))
    return Scene([steps], [f"never {elsewhere}"], rooms, objects=_stocked(w, rooms))


def _stocked(w: Words, rooms: list[str]) -> dict[str, list[str]]:
    """With something else in another room, so that looking for any object at all goes wrong."""
    return {w.room2: [w.obj2]} | {room: [w.obj] for room in rooms}


def _hiding_place(w: Words, case: int) -> tuple[str, list[str]]:
    """Where the thing is, and the extra rooms."""
    rooms = w.of_kind(case + 1)
    return (w.room, *rooms)[case], rooms


@form(
    "search",
    2,
    "Search the rooms for the {obj}, and say the name of the room that it is in.",
    "I have lost my {obj}. Look in every room, and say which one has it.",
    "Find out which room has the {obj}, and announce that room's name.",
    code="""
    for room in get_all_rooms():
        go_to(room)
        if is_in_room("{obj}"):
            say(room)
    """,
    cases=(0, 1, 2),
)
def name_room(w: Words, case: int) -> Scene:
    place, rooms = _hiding_place(w, case)
    others = "|".join(room for room in (*w.named, *rooms) if room != place)
    return Scene([look(w.obj, place), say(place)], [f"never {say(others)}"], rooms, objects={place: [w.obj]})


@form(
    "search",
    2,
    'Look for {person} room by room. When you find them, say "{message}" and stop looking.',
    '{person} is somewhere in the building. Search until you meet them, no further, and say "{message}".',
    'Find {person} and tell them "{message}". Check no more rooms after that.',
    code="""
    for room in get_all_rooms():
        go_to(room)
        if is_in_room("{person}"):
            say("{message}")
            break
    """,
    cases=(0, 1, 2),
)
def find_person(w: Words, case: int) -> Scene:
    place, rooms = _hiding_place(w, case)
    told = say(w.message, place)
    limits = [f"never is_in_room after {told}"]
    return Scene(
        [look(w.person, place), told], limits, rooms, people={place: [w.person], w.room2: [w.person2]}
    )


@form(
    "search",
    3,
    "Find the {obj}, wherever it is, and put it in the {room2}.",
    "The {obj} is in one of the rooms. Search for it, and leave it in the {room2}.",
    "The {room2} is missing its {obj}. Look through the rooms and return it there.",
    code="""
    for room in get_all_rooms():
        go_to(room)
        if is_in_room("{obj}"):
            pick("{obj}")
            break
    go_to("{room2}")
    place("{obj}")
    """,
    cases=(0, 1, 2),
)
def retrieve(w: Words, case: int) -> Scene:
    place, rooms = _hiding_place(w, case)
    return Scene([look(w.obj, place), *carry(w.obj, place, w.room2)], rooms=rooms, objects={place: [w.obj]})


@form(
    "count",
    2,
    "Count the rooms that have a {obj}, and say the number.",
    "How many rooms have a {obj}? Check them all, then say the total.",
    "Look for a {obj} in every room, and announce in how many you saw one.",
    code="""
    count = 0
    for room in get_all_rooms():
        go_to(room)
        if is_in_room("{obj}"):
            count += 1
    say(str(count))
    """,
    cases=(0, 1, 3),
)
def rooms_with(w: Words, count: int) -> Scene:
    rooms = w.of_kind(max(count, 2))  # so that the number of rooms does not give the count away
    steps = [each([look(w.obj, room) for room in (*w.named, *rooms)]), say(str(count))]
    return Scene(steps, [no_number_but(count)], rooms, objects=_stocked(w, rooms[:count]))


@form(
    "count",
    3,
    "Check every {kind} for a {obj}, and say how many have none.",
    'Among the rooms with "{kind}" in their name, count those without a {obj}. Say the number.',
    "Each {kind} should have a {obj}. Go and see how many lack one, and announce the total.",
    code="""
    count = 0
    for room in get_all_rooms():
        if "{kind}" in room:
            go_to(room)
            if not is_in_room("{obj}"):
                count += 1
    say(str(count))
    """,
    cases=((2, 2), (3, 2), (4, 1)),
)
def kind_without(w: Words, case: tuple[int, int]) -> Scene:
    rooms, stocked = w.of_kind(case[0]), case[1]
    lacking = len(rooms) - stocked
    steps = [each([look(w.obj, room) for room in rooms]), say(str(lacking))]
    objects = {room: [w.obj if number < stocked else w.obj2] for number, room in enumerate(rooms)}
    return Scene(steps, [no_number_but(lacking)], rooms, objects=objects)


@form(
    "poll",
    2,
    "Go to every room, and if there is a person, ask whether {whether}, yes or no.",
    "Ask the person in each occupied room if {whether}. Offer yes and no.",
    "Some rooms have a person in them. Put a yes or no question to each: find out if {whether}.",
    code="""
    for room in get_all_rooms():
        go_to(room)
        if is_in_room("person"):
            ask("person", "{question}", ["yes", "no"])
    """,
    cases=(1, 3),
)
def everyone(w: Words, count: int) -> Scene:
    people = {room: [name] for room, name in zip(w.of_kind(count), PEOPLE, strict=False)}
    steps = [each([ask("person", w.topic, room) for room in people])]
    return Scene(steps, [f"at most {count} ask"], list(people), people=people)


@form(
    "poll",
    3,
    "Ask the person in every {kind} whether {whether}, and say how many said yes.",
    "There is one person in each {kind}. Ask them all if {whether}, then announce the number of yes votes.",
    "Take a yes or no poll in every {kind}: ask if {whether}. Say the total of yes answers.",
    code="""
    count = 0
    for room in get_all_rooms():
        if "{kind}" in room:
            go_to(room)
            if ask("person", "{question}", ["yes", "no"]) == "yes":
                count += 1
    say(str(count))
    """,
    cases=(("no", "no"), ("yes", "no", "yes"), ("yes", "yes", "no", "yes")),
)
def tally(w: Words, votes: tuple[str, ...]) -> Scene:
    people = {room: [name] for room, name in zip(w.of_kind(len(votes)), PEOPLE, strict=False)}
    steps = [each([ask("person", w.topic, room) for room in people]), say(str(votes.count("yes")))]
    answers = {name: [vote] for name, vote in zip(PEOPLE, votes, strict=False)}
    return Scene(steps, [no_number_but(votes.count("yes"))], list(people), people=people, answers=answers)


FORMS = forms_in(globals())
