"""The messages to send, from a prompt in any of the usual shapes."""

from itertools import takewhile
from typing import Any

from serve.bench.traffic.request import Messages

_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "assistant"), "assistant"),
    "system": "system",
}
LATER_TURNS, LAST_ANSWER = "turns after the first", "a conversation's last answer"


def as_messages(prompt: Any, first_turn: bool, whole: bool) -> tuple[Messages, str | None] | None:
    """With what was left out of them. Empty if nobody asks anything, and None if it is no prompt.

    A data set's conversation holds its answers, which a `whole` request would mean to continue.
    """
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}] * bool(prompt.strip()), None
    if isinstance(prompt, dict):
        prompt = [prompt]
    if not isinstance(prompt, list):
        return None
    if prompt and isinstance(prompt[0], list):  # BFCL has a list of messages for each turn
        found = as_messages(prompt[0], first_turn, whole)
        return found and (found[0], LATER_TURNS if prompt[1:] else found[1])
    if not (messages := list(map(_message, prompt))) or None in messages:
        return None if messages else ([], None)
    chat = [message for message in messages if message]
    if first_turn or not all(isinstance(turn, dict) and "role" in turn for turn in prompt):
        system = list(takewhile(lambda message: message["role"] == "system", chat))
        asked = [m for m in chat if m["role"] == "user" and m.get("content")]
        kept = [{"role": m["role"], "content": m.get("content")} for m in system + asked[:1]]
        return kept if asked else [], LATER_TURNS if len(chat) > len(kept) else None
    while chat and chat[-1]["role"] == "assistant" and not whole:
        chat.pop()
    return chat, LAST_ANSWER if len(chat) < len(prompt) else None


def _message(turn: Any) -> dict[str, Any] | None:
    match turn:
        case str():
            return {"role": "user", "content": turn}
        case {"role": "prompter", "text": str(text)}:  # OpenAssistant
            return {"role": "user", "content": text}
        case {"role": str(role)}:
            return {**turn, "role": role.strip().lower()}
        case {"from": str(who)}:
            return {"role": _SHAREGPT_ROLES.get(who.lower(), who), "content": turn.get("value")}
        case {"content": str(text)} | {"text": str(text)} | {"human": str(text)}:
            return {"role": "user", "content": text}
    return None
