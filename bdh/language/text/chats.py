"""A chat as text: each message is its role, a colon, a line break, its content and another line break."""

import json

from bdh.json_types import Json

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}  # ShareGPT's, and others'


def _message(given: Json) -> tuple[str, str]:
    fields = {str(name).lower(): value for name, value in given.items()} if isinstance(given, dict) else {}
    role, content = fields.get("role") or fields.get("from"), fields.get("content", fields.get("value"))
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise ValueError("a message needs a role and a text as its content")
    return _ROLES.get(role.strip().lower(), role.strip().lower()), content


def turns(chat: Json) -> list[tuple[str, str]]:
    """Each of the assistant's messages, after the text since the one before."""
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
