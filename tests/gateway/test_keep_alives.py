"""The makers' clients must read a stream with keep-alives in it as they read one without."""

import json

import openai
import pytest
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseCreatedEvent, ResponseInProgressEvent
from support.guard import eventually
from support.replicas import await_counts, in_the_background, keep_down

from guarded_vllm.gateway.keep_alives import KeepAlives
from guarded_vllm.gateway.request import ClientRequest


def keep_alives_for(route, **fields):
    body = json.dumps({"model": "m", "stream": True, **fields}).encode()
    return KeepAlives(ClientRequest("POST", route, len(body), body, is_kept=True), "base")


def data_in(stream):
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: ")]


def chunk(text):
    head = '{"id":"chatcmpl-a\\"b","object":"chat.completion.chunk","created":7,"model":"base"'
    return f'data: {head},"choices":[{{"index":0,"delta":{{"content":{json.dumps(text)}}}}}]}}\n\n'.encode()


@pytest.mark.parametrize("comes_first", [False, True])
def test_all_chunks_of_a_stream_have_one_id_and_time(comes_first):
    alive = keep_alives_for("/v1/chat/completions")
    looks_like_a_head = chunk("").decode()
    stream = (alive.next(100) if comes_first else b"") + alive.fitted(chunk("A"))
    stream += alive.next(200) + alive.fitted(chunk(looks_like_a_head))
    chunks = [ChatCompletionChunk.model_validate(each) for each in data_in(stream)]
    assert len(chunks) == 3 + comes_first
    assert len({(each.id, each.created, each.model) for each in chunks}) == 1
    assert "".join(each.choices[0].delta.content for each in chunks) == "A" + looks_like_a_head
    assert comes_first or chunks[1].id == 'chatcmpl-a"b'


def test_a_choice_that_has_ended_gets_no_further_chunk():
    alive = keep_alives_for("/v1/chat/completions", n=2)
    alive.fitted(chunk("A") + chunk("B").replace(b'"index":0', b'"index":1'))
    assert data_in(alive.next(0))[0]["choices"][0]["index"] == 1
    alive.fitted(chunk("C").replace(b'"index":0', b'"index":0,"finish_reason":"stop"'))
    assert data_in(alive.next(0)) == []


@pytest.mark.parametrize("comes_first", [False, True])
def test_a_response_is_created_once_and_its_events_are_numbered_without_a_gap(comes_first):
    def event(kind, number):
        data = f'{{"response":{{"id":"resp_own","created_at":7}},"sequence_number":{number},"type":"{kind}"}}'
        return alive.fitted(f"event: {kind}\ndata: {data}\n\n".encode())

    alive = keep_alives_for("/v1/responses", request_id="resp_own")
    stream = (alive.next(100) + alive.next(101) if comes_first else b"") + event("response.created", 0)
    stream += (later := alive.next(102)) + alive.next(103) + event("response.completed", 1)
    events = data_in(stream)
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    assert [each["type"] for each in events[1:-1]] == ["response.in_progress"] * (len(events) - 2)
    assert (events[0]["type"], stream.count(b"event: response.created")) == ("response.created", 1)
    assert {each["response"]["id"] for each in events} == {"resp_own"}
    ResponseInProgressEvent.model_validate(*data_in(later))
    assert not comes_first or ResponseCreatedEvent.model_validate(events[0])


def test_a_stream_that_is_held_for_long_begins_and_one_that_will_be_rejected_keeps_its_status(site):
    guard = site.serving(
        "--served-model-name", "model", "--gateway", "--allowed-origins", '["https://app.example"]'
    )
    bring_back = keep_down(site)
    unknown = in_the_background(guard.chat, stream=True, model="unknown")
    too_long = in_the_background(guard.chat, "x" * 30_000, stream=True)
    eventually(lambda: site.status["requests"]["held"] == 2)
    with (
        openai.OpenAI(base_url=f"{guard.url}/v1", api_key="none", max_retries=0, timeout=60) as client,
        client.chat.completions.with_streaming_response.create(
            model="model",
            messages=[{"role": "user", "content": "Hi"}],
            max_tokens=4,
            stream=True,
            extra_headers={"Origin": "https://app.example"},
        ) as answer,
    ):
        assert answer.headers["Access-Control-Allow-Origin"] == "https://app.example"
        stream = answer.parse()
        chunks = [next(stream)]
        bring_back()
        chunks += stream
    assert "".join(each.choices[0].delta.content for each in chunks) == "The "
    assert len({(each.id, each.created) for each in chunks}) == 1
    assert (unknown.result().status_code, too_long.result().status_code) == (404, 200)
    assert data_in(too_long.result().content.removesuffix(b"data: [DONE]\n\n"))[-1]["error"]["code"] == 400
    await_counts(site)
