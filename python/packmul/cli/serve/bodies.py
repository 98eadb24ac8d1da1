"""The JSON bodies of OpenAI's requests, as far as the server acts on them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

#: Of a request for embeddings, as at OpenAI.
MOST_INPUTS = 2048
#: To ignore another value of these would give a wrong answer. Other unknown fields do no harm.
_ONLY_VALUES: dict[str, object] = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "logprobs": False,
    "tools": [],
    "functions": [],
    "response_format": {"type": "text"},
    "modalities": ["text"],
}


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _joined(content: object) -> object:
    if not isinstance(content, list):
        return content
    texts = [part.get("text") if isinstance(part, dict) else None for part in content]
    if not all(isinstance(it, str) for it in texts):
        raise ValueError("only parts of text are supported")
    return "\n".join(map(str, texts))


def _single(prompt: object) -> object:
    if not isinstance(prompt, list) or not prompt or not isinstance(prompt[0], str | list):
        return prompt
    if len(prompt) > 1:
        raise ValueError("several prompts need a request each")
    return prompt[0]


def _texts(given: object) -> object:
    if isinstance(given, list) and given and isinstance(given[0], int | list):
        raise ValueError("send texts, since a client's token ids are seldom this model's")
    return _listed(given)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]], BeforeValidator(_listed)
    ] = Field([], max_length=16)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: it for name, it in fields.items() if it is not None}
        for name, allowed in _ONLY_VALUES.items():
            # Python takes 0 for False, but `logprobs: 0` asks for the chosen tokens' values.
            if repr(given.get(name, allowed)) != repr(allowed):
                raise ValueError(f"this server does not support {name}")
        return given


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined)]

    def for_template(self) -> dict[str, str]:
        return {"role": self.role.replace("developer", "system"), "content": self.content}


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)


class CompletionBody(Body):
    prompt: Annotated[str | list[int], BeforeValidator(_single)]


class EmbeddingBody(BaseModel):
    input: Annotated[
        list[Annotated[str, Field(min_length=1)]],
        Field(min_length=1, max_length=MOST_INPUTS),
        BeforeValidator(_texts),
    ]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1)
