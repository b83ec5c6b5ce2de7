"""Between text and tokens. Text is encoded once, on its way in; what was sampled is only ever decoded."""

import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from redink.config import PromptConfig
from redink.errors import InputError
from redink.records import Message, Task

_FIELD = re.compile(r"\{(\w+)\}")
_PARTIAL = "\ufffd"  # what a character decodes to until its last byte arrives


class Codec:
    def __init__(self, tokenizer: Any, prompt: PromptConfig) -> None:
        self._tokenizer, self._prompt = tokenizer, prompt
        self._decoder = getattr(tokenizer, "backend_tokenizer", tokenizer)
        bos = tokenizer.bos_token_id
        self._bos = [bos] if bos is not None and tokenizer.encode("a")[:1] == [bos] else []
        # A token holds at least one byte, so a stop text lies within this many of the last tokens.
        self._stop_window = max((len(stop.encode()) for stop in prompt.stop), default=0) + 1

    def opening(self, task: Task) -> str:
        """The start of the answer, written for the model."""
        return _fill(self._prompt.opening, task)

    def encode_prompt(self, task: Task) -> tuple[int, ...]:
        """The prompt and the opening, with exactly one beginning-of-text token if the model uses one."""
        # A lone surrogate (JSON allows them) would crash the tokenizer.
        text = (self._render(task) + self.opening(task)).encode(errors="replace").decode()
        tokens = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        tokens = tokens if tokens[:1] == self._bos else self._bos + tokens
        if not tokens:
            raise InputError(f"Task {task.id} has an empty prompt. Give it some text, or remove it.")
        return tuple(tokens)

    def _render(self, task: Task) -> str:
        messages: list[Message]
        if isinstance(task.prompt, str):
            messages = [{"role": "system", "content": self._prompt.system}] if self._prompt.system else []
            messages.append({"role": "user", "content": _fill(self._prompt.template, task)})
            if not (self._prompt.chat and self._tokenizer.chat_template):
                # A base model continues the text, and an opening starts on a line of its own.
                text = "\n\n".join(message["content"] for message in messages)
                return text + "\n" if self._prompt.opening and not text.endswith("\n") else text
        else:
            messages = [dict(message) for message in task.prompt]
            if not self._tokenizer.chat_template:
                raise InputError(
                    f"Task {task.id} is a list of chat messages, but the model has no chat template. "
                    "Use an instruction-tuned model, or write the prompts as text."
                )
        goes_on = messages[-1]["role"] == "assistant"
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=not goes_on, continue_final_message=goes_on
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The model's chat template refuses task {task.id}: {error}") from error

    def hits_stop_text(self, tokens: Sequence[int]) -> bool:
        if not self._prompt.stop:
            return False
        tail = self._decode(tokens[-self._stop_window :])
        return any(stop in tail for stop in self._prompt.stop)

    def decode_answer(
        self, context: Sequence[int], tokens: Sequence[int]
    ) -> tuple[str, list[tuple[int, int]]]:
        """The text of `tokens`, and the characters of it that each token spells.

        Each token is decoded behind the one before it, because some tokenizers drop a leading space. Tokens
        that spell one character between them all get that character.
        """
        text = ""
        spans = []
        behind, pending = list(context[-4:]), []
        known = self._decode(behind)
        start = 0
        for index, token in enumerate(tokens):
            pending.append(token)
            piece = self._decode(behind + pending)[len(known) :]
            end = len(text) + len(piece)
            if piece.endswith(_PARTIAL) and index < len(tokens) - 1 and len(pending) < 16:
                whole = len(text) + len(piece.rstrip(_PARTIAL))
                spans.append((min(start, whole), whole + 1))
                start = whole
                continue
            spans.append((min(start, end), end))
            text += piece
            start = len(text)
            if piece:
                behind, known = pending, self._decode(pending)
            else:
                behind = behind + pending
            pending = []
        return text, [(min(start, len(text)), min(end, len(text))) for start, end in spans]

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._decoder.decode(list(tokens), skip_special_tokens=True)


def _fill(template: str, task: Task) -> str:
    """Replace `{name}` with the task's field of that name, or with nothing. Other braces are text."""

    def field(match: re.Match[str]) -> str:
        value = task.prompt if match[1] == "prompt" else task.data.get(match[1])
        return "" if value is None else str(value)

    return _FIELD.sub(field, template)
