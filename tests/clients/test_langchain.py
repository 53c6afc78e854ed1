from typing import Literal

import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI, OpenAI
from pydantic import BaseModel

QUESTION = "What is the capital of France?"


class Capital(BaseModel):
    """A country's capital."""

    city: Literal["Paris", "Rome"]
    is_large: bool


@pytest.fixture
def settings(url):
    return {"base_url": f"{url}/v1", "api_key": "key", "model": "s", "temperature": 0, "max_retries": 0}


def test_chat(settings):
    chat = ChatOpenAI(**settings, max_tokens=12)
    reply = chat.invoke(QUESTION)
    assert "Paris" in reply.content
    assert reply.usage_metadata["output_tokens"] > 0
    assert "".join(chunk.content for chunk in chat.stream(QUESTION)) == reply.content


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(settings, method):
    assert isinstance(ChatOpenAI(**settings).with_structured_output(Capital, method=method).invoke(QUESTION), Capital)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_long_prompt_is_a_context_overflow(settings, streaming):
    with pytest.raises(ContextOverflowError):
        ChatOpenAI(**settings, streaming=streaming).invoke(" hello" * 9000)


def test_completions(settings):
    llm = OpenAI(**settings, max_tokens=2)
    assert llm.batch(["The capital of France is", "1, 2, 3,"]) == [" Paris.", " 4"]
    assert "".join(llm.stream("The capital of France is", stop=["."])) == " Paris"
