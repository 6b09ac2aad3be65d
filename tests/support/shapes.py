"""Requests as agents send them, through the makers' clients and their stream accumulators."""

import base64
import struct
import zlib

from support.models import CHAT_MODEL

LENGTH = 30
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather.", "parameters": CITY}
PLACE = {
    "type": "object",
    "properties": {name: {"type": "string", "maxLength": 20} for name in ("city", "country", "river")},
    "required": ["city", "country", "river"],
    "additionalProperties": False,
}


def said(text):
    return [{"role": "user", "content": text}]


def taught(question, answer):
    """The small model follows a pattern once three earlier turns have shown it."""
    turns = [
        [*said(question.format(city)), {"role": "assistant", "content": answer.replace("CITY", city)}]
        for city in ("Paris", "Berlin", "Madrid")
    ]
    return [*(each for turn in turns for each in turn), *said(question.format("Rome"))]


STORY = said("Tell me a long story about a lighthouse.")
JAPANESE = said("猫について日本語で書いてください。")
CALL = taught(
    "Weather in {}?", '<tool_call>\n{"name": "get_weather", "arguments": {"city": "CITY"}}\n</tool_call>'
)
# With the usual tokens of the closing tag in the prompt, vLLM would take the reasoning as already over.
THOUGHT = taught(
    "Is {} a city?",
    "<think>The user asks about CITY. I know that it is a <capital></think>Yes, CITY is a big and old city.",
)
COUNTING = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10,"


def chat(messages, model=CHAT_MODEL, **fields):
    def ask(clients, on_head):
        usual = {"max_tokens": LENGTH, "temperature": 0, "stream_options": {"include_usage": True}}
        with clients.openai.chat.completions.stream(
            model=model, messages=messages, **usual | fields
        ) as stream:
            on_head()
            chunks = [event.chunk for event in stream if event.type == "chunk"]
            message = stream.current_completion_snapshot.model_dump(warnings=False)
        assert len({(each.id, each.created) for each in chunks}) == 1
        return message

    return ask


def completion(prompt, **fields):
    def ask(clients, on_head):
        usual = {"max_tokens": LENGTH, "temperature": 0, "stream_options": {"include_usage": True}}
        stream = clients.openai.completions.create(
            model=CHAT_MODEL, prompt=prompt, stream=True, **usual | fields
        )
        on_head()
        *chunks, last = stream
        choices = {}
        for choice in (choice for chunk in chunks for choice in chunk.choices):
            whole = choices.setdefault(choice.index, {"text": "", "logprobs": [], "offsets": []})
            whole["text"] += choice.text
            whole["logprobs"] += choice.logprobs.token_logprobs if choice.logprobs else []
            whole["offsets"] += choice.logprobs.text_offset if choice.logprobs else []
            whole["end"] = (choice.finish_reason, choice.stop_reason)
        assert len({(each.id, each.created) for each in (*chunks, last)}) == 1
        return {"choices": choices, "usage": last.usage.model_dump()}

    return ask


def response(messages, model=CHAT_MODEL, *, keeps_item_ids=True, **fields):
    """Older releases give the items of the final response new ids."""

    def ask(clients, on_head):
        usual = {"max_output_tokens": LENGTH, "temperature": 0}
        with clients.openai.responses.stream(model=model, input=messages, **usual | fields) as stream:
            on_head()
            events = list(stream)
        final = events[-1].response
        assert [each.sequence_number for each in events] == list(range(len(events)))
        assert final.id == events[0].response.id
        item_ids = {each.item_id for each in events if hasattr(each, "item_id")}
        assert len(item_ids) == len(final.output)
        assert item_ids == {each.id for each in final.output} or not keeps_item_ids
        deltas = "".join(each.delta for each in events if each.type.endswith(".delta"))
        return final.model_dump(warnings=False) | {"deltas": deltas}

    return ask


def message(messages, model=CHAT_MODEL, **fields):
    def ask(clients, on_head):
        usual = {"max_tokens": LENGTH, "extra_body": {"temperature": 0}}
        with clients.anthropic.messages.stream(model=model, messages=messages, **usual | fields) as stream:
            on_head()
            return stream.get_final_message().model_dump(warnings=False)

    return ask


WITH_TOOLS = {
    "chat": chat(STORY),
    "chat, multi-byte": chat(JAPANESE),
    "chat, tool": chat(CALL, tools=[{"type": "function", "function": WEATHER}], max_tokens=60),
    "chat, logprobs": chat(STORY, logprobs=True, top_logprobs=2),
    "chat, n": chat(STORY, n=2, temperature=1, extra_body={"top_k": 1}),
    "chat, unknown fields": chat(STORY, metadata={"id": "a"}, extra_body={"not_invented_yet": [1]}),
    "chat, token ids": chat(STORY, extra_body={"return_token_ids": True}),
    "chat, min_tokens": chat(said("Say yes."), max_tokens=60, extra_body={"min_tokens": LENGTH}),
    "chat, grammar": chat(
        said("Name a city."),
        max_tokens=60,
        response_format={"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}},
    ),
    "completion": completion("Once upon a time"),
    "completion, stop": completion(COUNTING, stop=["23, 24,"], max_tokens=60),
    "completion, stop kept": completion(
        COUNTING, stop=["23, 24,"], max_tokens=60, extra_body={"include_stop_str_in_output": True}
    ),
    "completion, echo and logprobs": completion("Once upon a time", echo=True, logprobs=1),
    "completion, two prompts": completion(["Once upon a time", COUNTING]),
    "response": response(STORY),
    "response, multi-byte": response(JAPANESE),
    "response, tool": response(CALL, tools=[{"type": "function", **WEATHER}], max_output_tokens=60),
    "response, logprobs": response(STORY, include=["message.output_text.logprobs"], top_logprobs=1),
    "message": message(STORY, metadata={"user_id": "a"}),
    "message, multi-byte": message(JAPANESE),
    "message, tool": message(CALL, tools=[{"name": "get_weather", "input_schema": CITY}], max_tokens=60),
}
WITH_REASONING_AND_LORA = {
    "chat, reasoning": chat(THOUGHT, max_tokens=60),
    "response, reasoning": response(THOUGHT, max_output_tokens=60),
    "message, reasoning": message(THOUGHT, max_tokens=60),
    "chat, LoRA": chat(STORY, model="mine", max_tokens=40, extra_body={"ignore_eos": True}),
}


def with_an_image(model):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + bytes([4 * row, 0, 255 - 4 * row]) * 64 for row in range(64))
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", 64, 64, 8, 2, 0, 0, 0))
    png = base64.b64encode(
        b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    ).decode()
    question = {"type": "text", "text": "Describe this picture in detail."}
    source = {"type": "base64", "media_type": "image/png", "data": png}
    return {
        "chat, image": chat(
            said([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}"}}, question]),
            model,
        ),
        "message, image": message(said([{"type": "image", "source": source}, question]), model),
    }
