"""Tasks in rooms that the instruction names."""

from redink.domains.robot.suite.parts import Scene, Words, ask, carry, each, form, forms_in, go, look, say

YES_OR_NO = ("yes", "no")


@form(
    "announce",
    1,
    'Go to the {room} and say "{message}".',
    'Announce "{message}" in the {room}.',
    'The people in the {room} need to hear "{message}". Tell them.',
    'Say "{message}" once you have reached the {room}.',
    code="""
    go_to("{room}")
    say("{message}")
    """,
)
def one_room(w: Words, case: int) -> Scene:
    return Scene([go(w.room), say(w.message, w.room)])


@form(
    "announce",
    1,
    'Go to the {room}, then to the {room2}, and say "{message}" in each.',
    'Announce "{message}" first in the {room} and then in the {room2}.',
    'Say "{message}" in the {room2}, but only after you have said it in the {room}.',
    'Before you say "{message}" in the {room2}, say it in the {room}.',
    code="""
    for room in ["{room}", "{room2}"]:
        go_to(room)
        say("{message}")
    """,
)
def two_rooms(w: Words, case: int) -> Scene:
    second = say(w.message, w.room2)
    steps = [go(w.room), say(w.message, w.room), go(w.room2), second]
    return Scene(steps, [f"never {second} before {steps[1]}"])


@form(
    "fetch",
    1,
    "Take the {obj} from the {room} to the {room2} and leave it there.",
    "Bring the {room2} the {obj} that is in the {room}.",
    "The {obj} belongs in the {room2}, but it is in the {room}. Put it where it belongs.",
    "Put the {obj} in the {room2}. You will find it in the {room}.",
    code="""
    go_to("{room}")
    pick("{obj}")
    go_to("{room2}")
    place("{obj}")
    """,
)
def move(w: Words, case: int) -> Scene:
    objects = {w.room: [w.obj, w.obj2][: case + 1]}
    return Scene([go(w.room), *carry(w.obj, w.room, w.room2)], ["at most 1 pick"], objects=objects)


@form(
    "fetch",
    1,
    "Fetch me the {obj} from the {room} and put it down here.",
    "There is a {obj} in the {room}. Bring it here and set it down.",
    "I need the {obj} here. Get it from the {room} and leave it with me.",
    code="""
    start = get_current_location()
    go_to("{room}")
    pick("{obj}")
    go_to(start)
    place("{obj}")
    """,
    ends_at_start=True,
)
def bring(w: Words, case: int) -> Scene:
    objects = {w.room: [w.obj, w.obj2][: case + 1]}
    return Scene([go(w.room), *carry(w.obj, w.room, w.start)], ["at most 1 pick"], objects=objects)


@form(
    "deliver",
    1,
    "Pick up the {obj} here and drop it off in the {room}.",
    "Deliver the {obj} next to you to the {room}.",
    "The {room} needs this {obj}. Carry it over and put it down.",
    code="""
    pick("{obj}")
    go_to("{room}")
    place("{obj}")
    """,
)
def from_here(w: Words, case: int) -> Scene:
    return Scene(carry(w.obj, w.start, w.room), ["at most 1 pick"], objects={w.start: [w.obj]})


@form(
    "deliver",
    3,
    "Move the {obj} and the {obj2} from the {room} to the {room2}.",
    "The {room2} needs the {obj} and the {obj2}. Both are in the {room}. Deliver them.",
    "In the {room} are a {obj} and a {obj2}. Leave both in the {room2}.",
    code="""
    for item in ["{obj}", "{obj2}"]:
        go_to("{room}")
        pick(item)
        go_to("{room2}")
        place(item)
    """,
)
def two_things(w: Words, case: int) -> Scene:
    placed = each([f'place "{obj}" in "{w.room2}"' for obj in (w.obj, w.obj2)])
    steps = [go(w.room), f'pick in "{w.room}"', placed]
    return Scene(steps, ["at most 2 pick"], objects={w.room: [w.obj, w.obj2]})


@form(
    "conditional",
    1,
    'Go to the {room}. If {person} is there, say "{message}".',
    'See whether {person} is in the {room}, and only if so, say "{message}" there.',
    'Say "{message}" in the {room}, provided that you find {person} in it.',
    code="""
    go_to("{room}")
    if is_in_room("{person}"):
        say("{message}")
    """,
    cases=(True, False),
)
def if_present(w: Words, there: bool) -> Scene:
    steps = [go(w.room), look(w.person, w.room)]
    if there:
        return Scene([*steps, say(w.message, w.room)], people={w.room: [w.person]})
    return Scene(steps, [f"never {say(w.message)}"], people={w.room: [w.person2]})


@form(
    "conditional",
    1,
    'Go to the {room}. If there is no {obj}, say "{message}".',
    'Look for the {obj} in the {room}, and say "{message}" there if it is missing.',
    'Say "{message}" in the {room}, unless you see a {obj} in it.',
    code="""
    go_to("{room}")
    if not is_in_room("{obj}"):
        say("{message}")
    """,
    cases=(True, False),
)
def if_absent(w: Words, there: bool) -> Scene:
    steps = [go(w.room), look(w.obj, w.room)]
    if there:
        return Scene(steps, [f"never {say(w.message)}"], objects={w.room: [w.obj]})
    return Scene([*steps, say(w.message, w.room)], objects={w.room: [w.obj2]})


@form(
    "conditional",
    2,
    'Check the {room} for a {obj}. Say "{message}" if there is one, and "{message2}" if not.',
    'Go to the {room}. If it has no {obj}, say "{message2}". Otherwise say "{message}".',
    'Is there a {obj} in the {room}? Go and look. If so, say "{message}", or else "{message2}".',
    code="""
    go_to("{room}")
    if is_in_room("{obj}"):
        say("{message}")
    else:
        say("{message2}")
    """,
    cases=(True, False),
)
def either_way(w: Words, there: bool) -> Scene:
    right, wrong = (w.message, w.message2) if there else (w.message2, w.message)
    objects = {w.room: [w.obj if there else w.obj2]}
    return Scene([go(w.room), look(w.obj, w.room), say(right)], [f"never {say(wrong)}"], objects=objects)


@form(
    "tidy",
    2,
    "If there is a {obj} in the {room}, move it to the {room2}.",
    "Check the {room} for a {obj}. Should you find one, put it in the {room2}.",
    "A {obj} may have been left in the {room}. If so, it goes in the {room2}.",
    code="""
    go_to("{room}")
    if is_in_room("{obj}"):
        pick("{obj}")
        go_to("{room2}")
        place("{obj}")
    """,
    cases=(True, False),
)
def put_away(w: Words, there: bool) -> Scene:
    steps = [go(w.room), look(w.obj, w.room), *(carry(w.obj, w.room, w.room2) if there else ())]
    return Scene(steps, [f"at most {int(there)} pick"], objects={w.room: [w.obj if there else w.obj2]})


@form(
    "tidy",
    3,
    "If the {room} has no {obj}, bring it one from the {room2}.",
    "Check that there is a {obj} in the {room}. If not, get one from the {room2} and leave it there.",
    "The {room2} has a spare {obj}. Put it in the {room}, unless that has one already.",
    code="""
    go_to("{room}")
    if not is_in_room("{obj}"):
        go_to("{room2}")
        pick("{obj}")
        go_to("{room}")
        place("{obj}")
    """,
    cases=(True, False),
)
def restock(w: Words, there: bool) -> Scene:
    steps = [go(w.room), look(w.obj, w.room), *(() if there else carry(w.obj, w.room2, w.room))]
    objects = {w.room: [w.obj if there else w.obj2], w.room2: [w.obj]}
    return Scene(steps, [f"at most {int(not there)} pick"], objects=objects)


@form(
    "question",
    1,
    "Go to the {room} and ask {person} whether {whether}, yes or no.",
    "Ask {person}, who is in the {room}, if {whether}. Offer yes and no.",
    "{person} is in the {room}. Find out if {whether}, with a yes or no question.",
    code="""
    go_to("{room}")
    ask("{person}", "{question}", ["yes", "no"])
    """,
    cases=YES_OR_NO,
)
def just_ask(w: Words, answer: str) -> Scene:
    people = {w.room: [w.person2, w.person]}
    return Scene([go(w.room), ask(w.person, w.topic, w.room)], people=people, answers={w.person: [answer]})


@form(
    "question",
    2,
    'Ask {person} in the {room} whether {whether}. If yes, say "{message}".',
    'Go to the {room} and ask {person} if {whether}. Reply "{message}" to a yes, and nothing to a no.',
    '{person} is in the {room}. Ask if {whether}, and say "{message}" unless the answer is no.',
    code="""
    go_to("{room}")
    if ask("{person}", "{question}", ["yes", "no"]) == "yes":
        say("{message}")
    """,
    cases=YES_OR_NO,
)
def reply(w: Words, answer: str) -> Scene:
    steps = [go(w.room), ask(w.person, w.topic, w.room), *[say(w.message, w.room)] * (answer == "yes")]
    limits = [f"never {say(w.message)}"] * (answer == "no")
    return Scene(steps, limits, people={w.room: [w.person]}, answers={w.person: [answer]})


@form(
    "relay",
    2,
    "Ask {person} in the {room} whether {whether}, yes or no, and repeat the answer in the {room2}.",
    "{person2} is in the {room2} and wants a yes or no from {person} in the {room}: ask if {whether}, "
    "and pass it on.",
    "Go to the {room}, ask {person} if {whether}, then tell {person2} in the {room2} the yes or no.",
    code="""
    go_to("{room}")
    answer = ask("{person}", "{question}", ["yes", "no"])
    go_to("{room2}")
    say(answer)
    """,
    cases=YES_OR_NO,
)
def pass_answer(w: Words, answer: str) -> Scene:
    return Scene(
        [go(w.room), ask(w.person, w.topic, w.room), go(w.room2), say(answer, w.room2)],
        ["never " + say("no" if answer == "yes" else "yes", w.room2)],
        people={w.room: [w.person], w.room2: [w.person2]},
        answers={w.person: [answer]},
    )


@form(
    "relay",
    2,
    'See if {person} is in the {room}. If so, go to the {room2} and say "{message}".',
    'Tell the {room2} "{message}", but only if you first find {person} in the {room}.',
    'Look for {person} in the {room}. If they are in, the {room2} should hear "{message}".',
    code="""
    go_to("{room}")
    if is_in_room("{person}"):
        go_to("{room2}")
        say("{message}")
    """,
    cases=(True, False),
)
def pass_news(w: Words, there: bool) -> Scene:
    steps = [go(w.room), look(w.person, w.room)]
    if there:
        return Scene([*steps, go(w.room2), say(w.message, w.room2)], people={w.room: [w.person]})
    return Scene(steps, [f"never {say(w.message)}"], people={w.room: [w.person2]})


@form(
    "order",
    3,
    "Ask {person} in the {room} to choose the {obj} or the {obj2}, and bring it from the {room2}.",
    "The {room2} has a {obj} and a {obj2}. Ask {person} in the {room} which they want, and deliver it.",
    "Offer {person}, in the {room}, a {obj} or a {obj2}. Get their choice from the {room2} and hand it over.",
    code="""
    go_to("{room}")
    item = ask("{person}", "Which one?", ["{obj}", "{obj2}"])
    go_to("{room2}")
    pick(item)
    go_to("{room}")
    place(item)
    """,
)
def take_order(w: Words, case: int) -> Scene:
    choice = (w.obj, w.obj2)[case]
    asked = f'ask "{w.person}" offering "{w.obj}" offering "{w.obj2}"'
    return Scene(
        [go(w.room), asked, go(w.room2), *carry(choice, w.room2, w.room)],
        ["at most 1 pick"],
        objects={w.room2: [w.obj, w.obj2]},
        people={w.room: [w.person]},
        answers={w.person: [choice]},
    )


@form(
    "wait",
    2,
    'Wait in the {room} until {person} arrives, then say "{message}".',
    'Go to the {room}. As soon as {person} turns up there, say "{message}".',
    '{person} is on the way to the {room}. Wait there, and greet them with "{message}".',
    code="""
    go_to("{room}")
    while not is_in_room("{person}"):
        time.sleep(1)
    say("{message}")
    """,
    cases=(0, 2, 7),
)
def for_person(w: Words, looks: int) -> Scene:
    seen = look(w.person, w.room) + ' returning "true"'
    return Scene(
        [go(w.room), seen, say(w.message, w.room)],
        [f"never {say(w.message)} before {seen}"],
        people={w.room: [w.person]},
        arrives={w.person: looks},
    )


@form(
    "wait",
    2,
    "Wait in the {room} for the {obj} to arrive, then deliver it to the {room2}.",
    "A {obj} will be dropped off in the {room}. Wait for it there, and put it in the {room2}.",
    "Stay in the {room} until there is a {obj}, and then move it to the {room2}.",
    code="""
    go_to("{room}")
    while not is_in_room("{obj}"):
        time.sleep(1)
    pick("{obj}")
    go_to("{room2}")
    place("{obj}")
    """,
    cases=(0, 2, 7),
)
def for_parcel(w: Words, looks: int) -> Scene:
    steps = [go(w.room), look(w.obj, w.room), *carry(w.obj, w.room, w.room2)]
    return Scene(steps, ["at most 1 pick"], objects={w.room: [w.obj]}, arrives={w.obj: looks})


@form(
    "wait",
    2,
    "Keep asking {person} in the {room} whether {whether} until the answer is yes.",
    "Go to the {room} and ask {person} if {whether}. Ask again for as long as they say no.",
    "{person} is in the {room}. Ask if {whether}, over and over, and stop at the first yes.",
    code="""
    go_to("{room}")
    while ask("{person}", "{question}", ["yes", "no"]) == "no":
        time.sleep(1)
    """,
    cases=(0, 1, 5),
)
def for_yes(w: Words, refusals: int) -> Scene:
    return Scene(
        [go(w.room), ask(w.person, w.topic, w.room) + ' returning "yes"'],
        [f"at most {refusals + 1} ask"],
        people={w.room: [w.person]},
        answers={w.person: ["no"] * refusals + ["yes"]},
    )


FORMS = forms_in(globals())
