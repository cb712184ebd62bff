"""What calls take and give. The server's inference.proto documents each field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict


@dataclass
class ToolCall:
    """In a piece of a stream, one with no name has more of the arguments of the call before."""

    id: str
    name: str
    arguments: str
    """The text of a JSON object."""


class Message(TypedDict):
    role: str
    content: NotRequired[str]
    reasoning: NotRequired[str]
    tool_calls: NotRequired[Sequence[ToolCall]]
    tool_call_id: NotRequired[str]


class Tool(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[Mapping[str, Any]]
    strict: NotRequired[bool]


Prompt = str | Sequence[int]
Input = Prompt | Sequence[Message]


class ChatSettings(TypedDict, total=False):
    """What the model's template is told, beside the messages."""

    tools: Sequence[Tool]
    template_variables: Mapping[str, Any]
    thinking: bool
    reasoning_effort: str
    continue_final_message: bool


class Settings(ChatSettings, total=False):
    model: str
    max_tokens: int
    min_tokens: int
    priority: int
    thinking_budget: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    logprobs: bool
    top_logprobs: int
    logit_bias: Mapping[int, float]
    ignore_eos: bool
    weight_bits: int
    allowed_token_ids: Sequence[int]
    cache_salt: str
    # At most one of these three.
    choices: Sequence[str]
    regex: str
    json_schema: Mapping[str, Any]
    strict: bool
    """If false, a `json_schema` that can be enforced only in part gives a warning, not an error."""
    tool_choice: Literal["auto", "none", "required"]
    tool_name: str
    """The reply is one call of this tool."""
    allowed_tools: Sequence[str]
    one_call: bool


@dataclass
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0
    # These depend on the server's load, so equal replies may differ in them.
    draft_tokens: int = field(default=0, compare=False)
    accepted_draft_tokens: int = field(default=0, compare=False)


@dataclass
class Reply:
    """A whole reply, or a piece of one. Only the last has a finish reason, usage and warnings."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    usage: Usage | None = None
    reasoning: str = ""
    warnings: list[str] = field(default_factory=list)
    request_id: str = field(default="", compare=False)
    """The `id` in the server's log. If a proxy replaces ids, only the last piece has its."""

    def append(self, piece: "Reply") -> None:
        self.reasoning += piece.reasoning
        self.text += piece.text
        self.token_ids += piece.token_ids
        self.logprobs += piece.logprobs
        self.top_logprobs += piece.top_logprobs
        for call in piece.tool_calls:
            if call.name:
                self.tool_calls.append(ToolCall(call.id, call.name, ""))
            self.tool_calls[-1].arguments += call.arguments
        self.finish_reason = piece.finish_reason
        self.usage = piece.usage
        self.warnings += piece.warnings
        self.request_id = piece.request_id


@dataclass
class Score:
    token_ids: list[int]
    logprobs: list[float]
    """One for each token after the first."""
    reply_tokens: int = 0
    """If a chat ends with the assistant's message: how many of the last tokens that message has."""
    request_id: str = field(default="", compare=False)

    @property
    def reply_logprobs(self) -> list[float]:
        return self.logprobs[-self.reply_tokens :] if self.reply_tokens else []


@dataclass
class Model:
    name: str
    architecture: str
    format: str
    device: str
    context_length: int
    vocabulary_size: int
    has_chat_template: bool
