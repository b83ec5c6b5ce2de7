"""A model behind an OpenAI-compatible endpoint. The API key goes to the client, and nowhere else."""

import os
import re
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import openai

from redink.data.loading import counted
from redink.errors import InputError, RedinkError
from redink.evaluation.chat.folder import CUT_OFF, Keep
from redink.evaluation.chat.settings import KEY_VARIABLE, JudgeSettings
from redink.records import Message
from redink.terminal import note

_GO_ON = "Repeat the command to go on from what was saved."
# How servers say that this one request will never do, while others may.
_THIS_REQUEST = re.compile(
    r"context.(length|size|window)|content.(filter|policy)|too.long|maximum model length|`inputs`.*tokens",
    re.IGNORECASE,
)
_LONGEST_WAIT = 120  # seconds of Retry-After that the client sits out
_SHORTEST_KEY = 8  # a shorter one is a placeholder for a local server, and may be a word of any reply


class Endpoint:
    """`section` is what the user calls these settings. No message quotes one that might hold a key."""

    def __init__(self, settings: JudgeSettings, section: str) -> None:
        self._settings, self._section = settings, section
        self.url = _base_url(settings.url or "", section)
        self._key = _api_key(settings.key_env, section)
        fields = {"temperature": 0, "max_tokens": settings.max_tokens} | settings.request
        self.fields = {name: value for name, value in fields.items() if value is not None}
        hooks: dict[str, list[Any]] = {
            "request": [] if self._key else [_send_no_key],
            "response": [_give_up_without_quota],
        }
        # The client retries 408, 409, 429 and 5xx, after the server's Retry-After or a growing, random wait.
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "none",  # the client wants one
            http_client=openai.DefaultHttpxClient(event_hooks=hooks),
            max_retries=settings.retries,
            timeout=settings.timeout,
        )
        weakref.finalize(self, self._client.close)
        self._turned_down: list[str] = []
        self._refuse_unreachable()

    def ask(self, chats: Sequence[Sequence[Message]], keep: Keep) -> None:
        """Keeps each reply as it comes. A chat that the server turns down for its own sake gets none."""
        stopped = threading.Event()

        def ask_one(index: int) -> None:
            try:
                if not stopped.is_set() and (reply := self._reply(chats[index])) is not None:
                    keep(index, reply)
            except BaseException:
                stopped.set()
                raise

        with ThreadPoolExecutor(self._settings.concurrency) as pool:
            try:
                for future in as_completed([pool.submit(ask_one, index) for index in range(len(chats))]):
                    future.result()
            finally:
                stopped.set()  # requests under way are paid for, and are waited for
        if self._turned_down:
            note(f"{counted(len(self._turned_down), 'request')} turned down. {self._turned_down[0]}")
            self._turned_down.clear()

    def _refuse_unreachable(self) -> None:
        """Before hours of sampling. Any reply will do, since not every server or key lists models."""
        try:
            with suppress(openai.APIStatusError, openai.APITimeoutError):
                self._client.with_options(max_retries=0, timeout=20).models.with_raw_response.list()
        except openai.APIConnectionError as error:
            cause = self._brief(error.__cause__ or error)
            raise InputError(f"Cannot reach {self.url}: {cause}. Check {self._section}.url.") from None

    def _reply(self, chat: Sequence[Message]) -> str | None:
        messages: Any = list(chat)
        try:
            completion = self._client.chat.completions.create(
                model=self._settings.model or "", messages=messages, extra_body=self.fields
            )
            content, ending = completion.choices[0].message.content, completion.choices[0].finish_reason
            if ending == "content_filter":
                self._turned_down.append(f"The content filter of {self.url} stopped the reply.")
                return None
        except openai.APIStatusError as error:
            if error.status_code == 413 or (
                error.status_code in (400, 422) and _THIS_REQUEST.search(str(error.body))
            ):
                self._turned_down.append(self._said(error))
                return None
            problem = self._explain(error)
        except openai.APIError as error:
            problem = RedinkError(f"{self.url} stopped answering: {self._brief(error)}. {_GO_ON}")
        except (AttributeError, IndexError, TypeError, ValueError):
            problem = RedinkError(f"{self.url} sent something that is no chat completion. {_GO_ON}")
        else:
            text = self._redact(content) if isinstance(content, str) else ""
            return text + CUT_OFF if ending == "length" else text
        raise problem  # out here, so that no traceback carries the server's own words

    def _explain(self, error: openai.APIStatusError) -> RedinkError:
        status, section = error.status_code, self._section
        if status in (401, 403):  # the server's message may quote a part of the key
            which = f"the API key in {self._settings.key_env}" if self._key else "a request with no API key"
            return InputError(
                f"{self.url} refused {which} ({status}). Put a valid key in the environment variable that "
                f"{section}.key_env names, by default {KEY_VARIABLE}."
            )
        said = self._said(error)
        if error.code == "insufficient_quota":
            return RedinkError(f"{said} Raise the account's quota. {_GO_ON}")
        wait = error.response.headers.get("retry-after", "")
        if status == 429 and wait.isdecimal() and float(wait) > _LONGEST_WAIT:
            return RedinkError(f"{said} It asks for a wait of {float(wait) / 60:,.0f} minutes. {_GO_ON}")
        if status == 429:
            return RedinkError(f"{said} Lower {section}.concurrency or raise {section}.retries. {_GO_ON}")
        if status in (408, 409) or status >= 500:
            return RedinkError(f"{said} {_GO_ON}")
        return InputError(
            f"{said} Check the model's name, that {section}.url ends as the server expects (usually in /v1), "
            f"and {section}.request."
        )

    def _said(self, error: openai.APIStatusError) -> str:
        body = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        return (
            f"{self.url} answered {error.status_code}: {self._brief(body or error.response.reason_phrase)}."
        )

    def _redact(self, text: str) -> str:
        return text.replace(self._key, "[API key]") if len(self._key) >= _SHORTEST_KEY else text

    def _brief(self, message: object) -> str:
        return " ".join(self._redact(str(message)).split())[:300].rstrip(".")


def _send_no_key(request: Any) -> None:
    request.headers.pop("Authorization", None)


def _give_up_without_quota(response: Any) -> None:
    """It comes as a 429 too, but no wait ends it."""
    if response.status_code == 429 and b'"insufficient_quota"' in response.read():
        response.headers["x-should-retry"] = "false"


def _base_url(url: str, section: str) -> str:
    try:
        parts = urlsplit(url)
        is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address or not url.isprintable():
        raise InputError(f"{section}.url must be an address such as http://localhost:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError(
            f"{section}.url is shown in results, so it cannot hold a password or a query. "
            f"Put the API key in the environment variable {KEY_VARIABLE}."
        )
    return url.rstrip("/").removesuffix("/chat/completions")


def _api_key(variable: str | None, section: str) -> str:
    key = os.environ.get(variable or "", "").strip()
    if not key and variable not in (None, KEY_VARIABLE):
        raise InputError(
            f"The environment variable that {section}.key_env names is not set. "
            "Give the variable's name, not the key itself."
        )
    if not re.fullmatch(r"[!-~]*", key):
        raise InputError(f"The API key in {variable} holds a space or an unusual character. Copy it again.")
    return key
