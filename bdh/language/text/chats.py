"""Chats: lists of messages, each with a role and a content."""

import json

from bdh.json_types import Json

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}  # ShareGPT's, and others'


def _parts(given: Json) -> tuple[Json, Json]:
    fields = {str(name).lower(): value for name, value in given.items()} if isinstance(given, dict) else {}
    role, content = fields.get("role") or fields.get("from"), fields.get("content", fields.get("value", False))
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    return role, content


def is_chat(value: Json) -> bool:
    messages = map(_parts, value) if isinstance(value, list) and value else [(None, None)]
    return all(isinstance(role, str) and isinstance(content, str | None) for role, content in messages)


def as_lines(chat: Json) -> str:
    """For running text: each message begins a line, after its role."""
    return "\n".join(f"{role}: {content or ''}" for role, content in map(_parts, chat))


def _message(given: Json) -> tuple[str, str]:
    role, content = _parts(given)
    if not isinstance(role, str) or not isinstance(content, str):
        raise ValueError("a message needs a role and a text as its content")
    return _ROLES.get(role.strip().lower(), role.strip().lower()), content


def turns(chat: Json) -> list[tuple[str, str]]:
    """Each of the assistant's messages, after the text since the one before. A role and its colon take a line."""
    messages = json.loads(chat or "[]") if isinstance(chat, str) else chat or []  # a CSV cell holds JSON
    if not isinstance(messages, list):
        raise ValueError("a chat must be a list of messages")
    found, prompt = [], ""
    for role, content in map(_message, messages):
        prompt += f"{role}:\n"
        if role == "assistant":
            found.append((prompt, content))
        prompt = "\n" if role == "assistant" else f"{prompt}{content}\n"
    return found
