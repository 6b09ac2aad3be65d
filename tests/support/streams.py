"""Read a stream as its client would, and tell the gateway's keep-alives from the model's events."""

import json
import re

TEXT = "The cat 猫が窓のそばで眠っている。 sleeps 😺 on. "
"""The stand-in's greedy answer repeats this."""
KEEP_ALIVE = re.compile(
    r'("delta":\{"content":""\}|"text":""),"logprobs":null,"finish_reason":null(,"stop_reason":null)?\}\]\}$',
    re.MULTILINE,
)


def events(answer):
    lines = (line for line in answer.text.splitlines() if line.startswith("data: "))
    return [re.sub(r'"created":\d+', "", line) for line in lines if not KEEP_ALIVE.search(line)]


def joined(answer, key):
    choices = [
        choice
        for line in answer.text.splitlines()
        if line.startswith("data: {")
        for choice in json.loads(line[6:])["choices"]
    ]
    return [item for choice in choices for item in (choice.get("delta", {}) | choice).get(key) or ()]


def text_of(answer):
    return "".join(joined(answer, "content"))


def greedy_text(tokens):
    return (TEXT * tokens).encode()[:tokens].decode(errors="ignore")
