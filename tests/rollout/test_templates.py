"""The renderer against every chat template that TRL ships."""

import json
from contextlib import suppress

import pytest
from chat_templates import STOPS, TAGS, TEMPLATES
from jinja2 import TemplateError
from tiny import make_tokenizer

from redink import InputError, Task
from redink.config import PromptConfig
from redink.core.reasoning import answer_of, reasoning_of
from redink.rollout.dialogue import Dialogue

TOKENIZER = make_tokenizer()
TOKENIZER.add_special_tokens({"additional_special_tokens": STOPS + TAGS})
ONLY_PARTS = ("idefics", "llava_next", "smolvlm")

USER = {"role": "user", "content": "Half of ten?"}
ANSWER = {"role": "assistant", "content": "Five."}
EARLIER = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "description": "A number."}}}
TOOLS = [{"type": "function", "function": {"name": "halve", "description": "Halves.", "parameters": SCHEMA}}]
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "halve", "arguments": {"n": 10}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
THINKING = {"enable_thinking": True, "thinking": True}


def codec(name, **prompt):
    TOKENIZER.chat_template = TEMPLATES[name].read_text() if name in TEMPLATES else name
    stops = STOPS + ["<|end|>"] * name.startswith("phi")
    return Dialogue(TOKENIZER, PromptConfig(**prompt), frozenset(TOKENIZER.convert_tokens_to_ids(stops)))


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def theirs(name, messages, **options):
    if name.startswith(ONLY_PARTS):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    return "<s>" + TOKENIZER.apply_chat_template(messages, tokenize=False, **options).removeprefix("<s>")


def taught(own, reply, prompt=(USER,), **data):
    """The prompt, what is taught after it, and that as a reward would get it had it been sampled."""
    task = Task(id="t", prompt=prompt, data={"completion": reply, **data})
    tokens, start = own.encode_demonstration(task, own._stop_ids)
    assert tokens[:start] == own.encode_prompt(task)
    assert [token in own._stop_ids for token in tokens[start:]].index(True) == len(tokens) - start - 1
    turn, _ = own.decoder(task, tokens[:start]).text(tokens[:start], tokens[start:])
    return TOKENIZER.decode(tokens[:start]), TOKENIZER.decode(tokens[start:]), turn


def test_trl_has_templates_of_each_kind():
    assert {"qwen3", "gptoss", "gemma4", "mistral_large_4", "deepseek_r1_distill"} <= TEMPLATES.keys()


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_is_the_truth_for_prompts_and_for_what_is_taught(name):
    own = codec(name)
    template = own.template(Task(id="t", prompt="a"))
    tools = (
        TOOLS if template.writes_calls and template._lists_tools else None
    )  # for the rest, see test_calls.py
    for messages, options in [
        ([USER], {}),
        ([*EARLIER, USER], {"enable_thinking": False}),
        ([USER], THINKING),
    ]:
        expected = theirs(name, messages, add_generation_prompt=True, tools=tools, **options)
        data = {"tools": tools, "chat_template_kwargs": options}
        assert list(own.encode_prompt(Task(id="t", prompt=messages, data=data))) == encode(expected)
        prompt, written, turn = taught(own, "Five.", messages, **data)
        assert (answer_of(turn).strip(), reasoning_of(turn)) == ("Five.", "")
        whole = theirs(name, [*messages, ANSWER], tools=tools, **options)
        if whole.startswith(prompt) and "<think>" not in prompt[-9:]:
            # Some write no token that ends a last turn.
            assert whole.startswith(prompt + written.removesuffix("<|user|>").removesuffix("</s>"))

    rendered = theirs(name, [USER], add_generation_prompt=True)
    assert taught(own, "Five.", rendered) == taught(own, "Five.")

    thought = "Two fives make ten."
    fields = [ANSWER | {key: thought} for key in ("reasoning_content", "thinking")]
    wholes = [theirs(name, [USER, reply], **THINKING) for reply in fields]
    for reply in [*fields, f"<think>\n{thought}\n</think>\n\nFive."]:
        prompt, written, turn = taught(own, reply, chat_template_kwargs=THINKING)
        assert answer_of(turn).strip() == "Five." and turn.count("<think>") <= 1
        whole = next((whole for whole in wholes if thought in whole), None)
        if whole or isinstance(reply, str) or prompt.rstrip().endswith("<think>"):
            assert reasoning_of(turn) == thought
        if whole and reply in fields and whole.startswith(prompt):
            assert whole.startswith(prompt + written.removesuffix("<|user|>"))

    try:
        prompt, written, _ = taught(own, CALLING, tools=TOOLS)
    except InputError:  # only where the template itself would lose the call
        with suppress(TemplateError, TypeError):
            assert "halve" not in theirs(name, [USER, CALLING])
    else:
        assert "halve" in written and "10" in written

    opened = codec(name, opening="```python\n")
    task = Task(id="t", prompt=[USER])
    text = TOKENIZER.decode(opened.encode_prompt(task))
    assert text.startswith(rendered)
    if opened.opening(task):
        before = rendered[rendered.rfind("<think>") :] if rendered.rstrip().endswith("<think>") else ""
        assert answer_of(before + text.removeprefix(rendered)).lstrip() == "```python\n"
    else:
        assert text == rendered and text.rstrip().endswith("<think>")


@pytest.mark.parametrize(
    ("name", "reply", "written"),
    [
        ("gptoss", "Five.", "<|channel|>final<|message|>Five.<|return|>"),
        ("gptoss", CALLING, ' to=functions.halve<|channel|>commentary json<|message|>{"n": 10}<|call|>'),
        ("qwen3_5_think", "Five.", "\n</think>\n\nFive.<|im_end|>"),
        ("qwen3_5_think", "10/2\n</think>\n\nFive.", "10/2\n</think>\n\nFive.<|im_end|>"),
        ("qwen3_8", "<think>10/2</think>Five.", "10/2\n</think>\n\nFive.<|im_end|>"),
        ("olmo3_think", ANSWER | {"reasoning": "10/2"}, "10/2</think>Five.</s>"),
        ("mistral_large_4", ANSWER | {"reasoning_content": "10/2"}, "[THINK]10/2[/THINK]Five.</s>"),
        ("glm5", "Five.", "</think>Five.<|user|>"),
        (
            "glm5",
            CALLING,
            "</think><tool_call>halve<arg_key>n</arg_key><arg_value>10</arg_value></tool_call><|observation|>",
        ),
        ("cohere2", "Five.", "Five.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
        ("qwen2_5", 'Split at "</think>".', 'Split at "</think>".<|im_end|>'),
        ("qwen3_5_nothink", "<think></think>Five.", "Five.<|im_end|>"),
    ],
)
def test_what_is_taught(name, reply, written):
    assert taught(codec(name), reply)[1] == written


@pytest.mark.parametrize(
    ("name", "keys", "reply", "data", "message"),
    [
        (
            "qwen3_5_nothink",
            {},
            ANSWER | {"reasoning_content": "10/2"},
            {},
            "Task t has reasoning.*enable_thinking",
        ),
        ("gptoss", {}, CALLING | {"tool_calls": [CALL, CALL]}, {}, "Task t has several calls"),
        ("qwen3", {"chat": False}, CALLING, {}, "Task t ends in `tool_calls`"),
        ("qwen3", {}, "a", {"chat_template_kwargs": "off"}, "must be a mapping"),
        ("qwen3", {}, "a", {"chat_template_kwargs": {"chat_template": "x"}}, "holds chat_template"),
        ("gemma", {"system": "Be brief."}, "a", {}, "Task t is refused by the model's chat template"),
    ],
)
def test_what_cannot_be_taught_is_named(name, keys, reply, data, message):
    with pytest.raises(InputError, match=message):
        taught(codec(name, **keys), reply, **data)


def test_a_rows_options_override_the_recipes_and_may_be_json():
    own = codec("qwen3", chat_template_kwargs={"enable_thinking": False})
    assert taught(own, "a")[0].endswith("</think>\n\n")
    assert taught(own, "a", chat_template_kwargs={"enable_thinking": None})[0].endswith("</think>\n\n")
    assert taught(own, "a", chat_template_kwargs='{"enable_thinking": true}')[0].endswith("assistant\n")
    assert taught(own, "a", tools=json.dumps([TOOLS[0]["function"]])) == taught(own, "a", tools=TOOLS)
    assert taught(own, "a", tools=["hammer"]) == taught(own, "a")


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "deepseekv3_v2", "gemma4"])
def test_parts_and_arguments_as_json_are_given_as_the_template_takes_them(name):
    own, parts = codec(name), [{"type": "text", "text": "Half of t"}, {"type": "text", "value": "en?"}]
    as_json = CALLING | {
        "content": None,
        "tool_calls": [CALL | {"function": {"name": "halve", "arguments": '{"n": 10}'}}],
    }
    assert taught(own, as_json, [USER | {"content": parts}]) == taught(own, CALLING)


def test_a_prompt_that_only_quotes_the_template_is_still_a_question():
    own = codec("qwen2_5")
    rendered = theirs("qwen2_5", [USER], add_generation_prompt=True).removeprefix("<s>")
    assert taught(own, "Five.<|im_end|>\n", rendered) == taught(own, "Five.")
    assert taught(own, "a", f"Explain: {rendered}")[0].count("<|im_start|>assistant") == 2
    with pytest.raises(InputError, match=r"already been through.*prompt\.system"):
        taught(codec("qwen2_5", system="Be brief."), "a", rendered)


def sample(own, text, prompt=(USER,)):
    """The turn, if the model writes `text` until something stops it."""
    task = Task(id="t", prompt=prompt)
    context, tokens = own.encode_prompt(task), encode(text)
    decoder = own.decoder(task, context)
    count = next((n for n in range(1, len(tokens)) if decoder.hits_stop_text(tokens[:n])), len(tokens))
    turn, spans = decoder.text(context, tokens[:count])
    assert len(spans) == count
    return turn, [turn[start:end] for start, end in spans], decoder.plain(context, tokens[:count])


@pytest.mark.parametrize(
    ("name", "keys", "text", "turn"),
    [
        ("qwen3_6", {"stop": "."}, "A. B.</think>Five. More.", "<think>\nA. B.</think>Five."),
        ("qwen3_6", {"stop": "\n\n"}, "A\n</think>\n\nFive\n\nMore", "<think>\nA\n</think>\n\nFive\n\n"),
        ("qwen3_6", {"stop": "</think>"}, "A</think>Five", "<think>\nA</think>"),
        ("qwen3_6", {"opening": "```", "stop": "```"}, "x```y", "```x```"),
        ("qwen3_6", {"opening": "<think>\nSo"}, " 5</think>5", "<think>\nSo 5</think>5"),
        ("olmo3_think", {"opening": "```", "stop": "```"}, "A</think>```x```", "<think>A</think>```x```"),
        ("qwen2", {"stop": "<|done|>"}, "Five<|done|>More", "Five"),
        ("qwen2", {"stop": "</answer>"}, "<answer>5</answer>More", "<answer>5</answer>"),
    ],
)
def test_a_turn_has_the_prompts_tag_and_stops_only_in_its_answer(name, keys, text, turn):
    own = codec(name, **keys)
    assert sample(own, text)[0] == turn
    assert TOKENIZER.decode(own.encode_prompt(Task(id="t", prompt="a"))).count("<think>") <= 1


@pytest.mark.parametrize(
    ("keys", "prompt"),
    [({"chat": False}, "Half of ten? <think>"), ({}, [USER, {"role": "assistant", "content": "<think>So"}])],
)
def test_a_prompt_of_the_users_may_open_the_reasoning(keys, prompt):
    assert (
        sample(codec("qwen2", opening="It is", **keys), "five", prompt)[0].replace("\n", "") == "<think>five"
    )


def test_tokens_spell_their_own_characters_and_trl_gets_its_own_decoding():
    turn, pieces, plain = sample(codec("qwen3_6"), "a</think>b<|im_end|>")
    assert (turn, pieces, plain) == ("<think>\na</think>b", ["a", "</think>", "b", ""], "ab")


@pytest.mark.parametrize("is_opened", [False, True])
def test_reasoning_in_a_templates_own_spelling_is_found(is_opened):
    own = codec(
        "{% for m in messages %}<{{ m.role }}>{% if m.reasoning_content %}<|muse|>{{ m.reasoning_content }}"
        "<|speak|>{% endif %}{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>" + "<|muse|>" * is_opened + "{% endif %}"
    )
    start = "" if is_opened else "<|muse|>"
    turn, pieces, _ = sample(own, f"{start}a<|speak|>b")
    assert (turn, pieces[len(start)], pieces[-1]) == ("<think>a</think>b", "a", "b")
    assert answer_of(sample(own, f"{start}a draft")[0]) == ""
    assert taught(own, ANSWER | {"reasoning_content": "a"})[1] == f"{start}a<|speak|>Five.</s>"


@pytest.mark.parametrize(("name", "opening"), [("qwen3_6", ""), ("qwen3_6", "go "), ("gptoss", "go ")])
def test_an_experts_turns_are_taught_as_single_answers_are(name, opening):
    own, task = codec(name, opening=opening), Task(id="t", prompt="")
    tokens, positions = own.encode_episode(task, ["Start", "Next"], ["go up", "go up"], 100)
    written = taught(own, "go up", "Start")[1]
    assert TOKENIZER.decode([tokens[position] for position in positions]) == written * 2


def test_a_tokenizer_that_parses_its_responses_gives_the_message(monkeypatch):
    own, task = codec("qwen3_6"), Task(id="t", prompt=[USER])
    fields = {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "content": {"close": "<|im_end|>"},
    }
    template = {
        "defaults": {"role": "assistant"},
        "start_anchor": "<|im_start|>assistant\n",
        "fields": fields,
    }
    context = own.encode_prompt(task)
    tokens = encode("10/2</think>Five.<|im_end|>")
    assert own.decoder(task, context).message(context, tokens) is None
    monkeypatch.setattr(TOKENIZER, "response_template", template, raising=False)
    assert own.decoder(task, context).message(context, tokens) == ANSWER | {"reasoning_content": "10/2"}
