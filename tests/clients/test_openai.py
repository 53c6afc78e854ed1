from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

QUESTION = {"model": "s", "messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}


class City(BaseModel):
    name: Literal["Paris", "Rome"]


class Trip(BaseModel):
    city: City
    days: int = Field(ge=1, le=9)


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)


def test_chat_streamed_and_not(client):
    reply = client.chat.completions.create(**QUESTION, max_completion_tokens=12, logprobs=True, top_logprobs=1)
    text = reply.choices[0].message.content
    assert "Paris" in text
    assert b"".join(bytes(token.bytes) for token in reply.choices[0].logprobs.content).decode() == text

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**QUESTION, max_tokens=12, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert last.usage.total_tokens == reply.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens > 0


def test_completions_and_models(client):
    ask = {"model": "s", "prompt": "The capital of France is", "temperature": 0, "stop": "."}
    assert client.completions.create(**ask).choices[0].text == " Paris"
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**ask, stream=True)) == " Paris"
    assert [model.id for model in client.models.list()] == [client.models.retrieve("s").id] == ["s"]


def test_parse(client):
    trip = client.chat.completions.parse(**QUESTION, response_format=Trip).choices[0].message.parsed
    assert isinstance(trip, Trip)
    with client.chat.completions.stream(**QUESTION, response_format=Trip) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == trip


def test_a_tool_is_called_and_answered(client):
    tools = [openai.pydantic_function_tool(Trip)]
    choice = client.chat.completions.parse(**QUESTION, tools=tools, tool_choice="required").choices[0]
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert isinstance(call.function.parsed_arguments, Trip)

    named = {"type": "function", "function": {"name": "Trip"}}
    with client.chat.completions.stream(**QUESTION, tools=tools, tool_choice=named) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "Booked."}
    messages = [*QUESTION["messages"], choice.message, result]
    answer = client.chat.completions.create(**QUESTION | {"messages": messages}, tools=tools, max_tokens=8)
    assert answer.choices[0].message.content


def test_errors(client):
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(**QUESTION, top_p=2)
    assert refused.value.param == "top_p"
    with pytest.raises(openai.NotFoundError, match='the models are "s"'):
        client.chat.completions.create(**QUESTION | {"model": "gpt"}, stream=True)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()

    # These two agree on a first token and on nothing after it.
    filters = [{"name": "grammar", "params": {"regex": regex}} for regex in ["1[23]", "1[45]"]]
    stream = client.chat.completions.create(**QUESTION, stream=True, extra_body={"filters": filters})
    with pytest.raises(openai.APIError, match="allowed no token"):
        list(stream)
