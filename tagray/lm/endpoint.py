"""Texts to texts, by any server with OpenAI's chat API."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar
from urllib.parse import urlsplit

from tagray.errors import TagrayError
from tagray.hashing import digest

CHARS_PER_TOKEN = 4
"""A server's tokenizer is not at hand, so texts are cut and counted by this rule."""

_RETRIES = 8
_REFUSALS = ("content_filter", "content_policy_violation", "invalid_prompt")


@dataclass(frozen=True)
class Endpoint:
    """It holds no key. That is read from OPENAI_API_KEY at each use, and is never stored."""

    url: str
    model: str

    @classmethod
    def parse(cls, address: str) -> Endpoint:
        """From URL#MODEL."""
        url, _, model = address.partition("#")
        if "@" in urlsplit(url).netloc or "?" in url:
            raise TagrayError(
                "--writer's address is stored with every run, so it cannot hold a password or a "
                "query. Put the key in OPENAI_API_KEY."
            )
        if not model:
            raise TagrayError(f"Name the server's model too, as in --writer {url}#gpt-4.")
        return cls(url.rstrip("/"), model)

    @property
    def label(self) -> str:
        return self.model.rpartition("/")[2]


@dataclass(frozen=True)
class Ask:
    """Answers `request`, whose slots {0}, {1}, ... take about `slot_tokens` of an item's texts."""

    version: ClassVar[int] = 1
    opening: ClassVar[str] = ""

    endpoint: Endpoint
    request: str
    slot_tokens: int
    new_tokens: int

    def outputs(self) -> dict[str, str]:
        return {"text": digest(self.version, self)}

    def prompt(self, item: tuple[str, ...]) -> str:
        return self.request.format(*(text[: self.slot_tokens * CHARS_PER_TOKEN] for text in item))

    @contextmanager
    def session(self) -> Iterator[Callable[[tuple[str, ...]], str]]:
        """Yield a function from an item to its answer, which is empty if the server refuses."""
        import openai

        key, url = os.environ.get("OPENAI_API_KEY", "").strip(), self.endpoint.url
        timeout_s = float(os.environ.get("TAGRAY_WRITER_TIMEOUT_S", 120))
        # OpenAI's newer models accept only the newer name, which some servers ignore.
        limit = (
            "max_completion_tokens" if urlsplit(url).hostname == "api.openai.com" else "max_tokens"
        )
        options: dict[str, Any] = {"model": self.endpoint.model, limit: self.new_tokens}

        def answer(item: tuple[str, ...]) -> str:
            try:
                reply = client.chat.completions.create(
                    messages=[{"role": "user", "content": self.prompt(item)}],
                    temperature=0,
                    **options,
                )
            except openai.OpenAIError as error:
                if getattr(error, "code", None) in _REFUSALS:
                    return ""
                reason = str(error).replace(key, "[key]") if key else str(error)
                raise TagrayError(
                    f"{url} did not answer ({reason[:300]}). Check the address, the model's name "
                    "and OPENAI_API_KEY. The answers so far are kept."
                ) from None
            if getattr(reply, "choices", None) is None:
                raise TagrayError(f"{url} gave no chat completion. Its address should end in /v1.")
            text = " ".join(" ".join(c.message.content or "" for c in reply.choices[:1]).split())
            if not text and any(choice.finish_reason == "length" for choice in reply.choices):
                raise TagrayError(
                    f"{self.endpoint.label} spent all of its {self.new_tokens} tokens before it "
                    "answered, as models that reason do. Raise relation_tokens or "
                    "explanation_tokens, or name another model."
                )
            return text

        with openai.OpenAI(
            base_url=url, api_key=key or "none", max_retries=_RETRIES, timeout=timeout_s
        ) as client:
            yield answer
