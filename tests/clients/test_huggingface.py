import json

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

PROMPT = "The capital of France is"
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture
def client(url):
    return InferenceClient(url, token="key")


def test_text_generation(client):
    assert client.text_generation(PROMPT, max_new_tokens=2) == " Paris."
    reply = client.text_generation(PROMPT, max_new_tokens=9, stop=["."], details=True, decoder_input_details=True)
    assert (reply.generated_text, reply.details.finish_reason) == (" Paris.", "stop_sequence")
    assert [token.id for token in reply.details.tokens] == [7042, 30]
    assert "".join(token.text for token in reply.details.prefill) == PROMPT


def test_streaming(client):
    assert list(client.text_generation(PROMPT, max_new_tokens=2, stream=True)) == [" Paris", "."]
    *_, last = client.text_generation(PROMPT, max_new_tokens=2, stream=True, details=True)
    assert (last.generated_text, last.details.generated_tokens) == (" Paris.", 2)


def test_grammar(client):
    assert client.text_generation(PROMPT, grammar={"type": "regex", "value": "[0-9]{3}"}).isdigit()
    reply = client.text_generation(PROMPT, grammar={"type": "json", "value": SCHEMA})
    assert json.loads(reply)["city"] in ["Paris", "Rome"]


def test_chat_completion(client):
    text = client.chat_completion(MESSAGES, max_tokens=12, temperature=0).choices[0].message.content
    assert "Paris" in text
    chunks = client.chat_completion(MESSAGES, max_tokens=12, temperature=0, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text

    response_format = {"type": "json_schema", "json_schema": {"name": "capital", "schema": SCHEMA}}
    reply = client.chat_completion(MESSAGES, response_format=response_format)
    assert json.loads(reply.choices[0].message.content)["city"] in ["Paris", "Rome"]


def test_errors_and_info(client, url):
    with pytest.raises(ValidationError, match="max_new_tokens"):
        client.text_generation(PROMPT, max_new_tokens=9000)
    # The client refuses these two calls for any other provider.
    client = InferenceClient(url, token="key", provider="hf-inference")
    assert client.health_check()
    assert client.get_endpoint_info()["max_total_tokens"] == 8192
