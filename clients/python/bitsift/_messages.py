"""Between the package's types and the service's messages."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from importlib.resources import files
from typing import Any, Generic, TypeVar

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from bitsift._types import (
    ChatSettings,
    Input,
    Model,
    Reply,
    Score,
    Settings,
    ToolCall,
    Usage,
)

T = TypeVar("T")

# A pool of our own, so that a program may also load the same proto itself.
_POOL = descriptor_pool.DescriptorPool()
_DESCRIPTORS = files("bitsift").joinpath("inference.binpb").read_bytes()
_POOL.Add(descriptor_pb2.FileDescriptorSet.FromString(_DESCRIPTORS).file[0])

_FINISH_REASONS: dict[int, Any] = {1: "stop", 2: "length", 3: "tool_calls"}
_TOOL_MODES = {"auto": 0, "none": 1, "required": 2}


def _class(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"bitsift.v1.{name}"))


@dataclass
class Call(Generic[T]):
    path: str
    request: bytes
    read: Callable[[bytes], T]


def _call(method: str, request: Mapping[str, Any], convert: Callable[[Any], T]) -> Call[T]:
    response = _class(f"{method}Response")
    return Call(
        f"/bitsift.v1.Inference/{method}",
        _class(f"{method}Request")(**request).SerializeToString(),
        lambda data: convert(response.FromString(data)),
    )


def _copy(kind: Any, message: Any) -> Any:
    return kind(*(getattr(message, field.name) for field in fields(kind)))


def _given(settings: Mapping[str, Any], known: frozenset[str]) -> dict[str, Any]:
    if unknown := settings.keys() - known:
        raise TypeError(f"there is no setting {min(unknown)}")
    return {name: value for name, value in settings.items() if value is not None}


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _is_chat(given: Any) -> bool:
    return len(given) > 0 and isinstance(given[0], Mapping)


def _input(given: Any, chat: Mapping[str, Any], text: str = "prompt") -> dict[str, Any]:
    if not _is_chat(given):
        if chat.get("tools"):
            raise ValueError("tools need a list of messages, not a prompt")
        if names := [name for name, value in chat.items() if value or name == "thinking"]:
            raise ValueError(f"{min(names)} needs a list of messages, not a prompt")
        if isinstance(given, str):
            return {text: given}
        if any(isinstance(item, str) for item in given):
            raise TypeError("expected one text, token ids or messages, got a list of texts")
        return {"tokens": {"ids": given}}
    if any(not isinstance(message.get("content") or "", str) for message in given):
        raise TypeError("a message's content must be one text")
    messages = [
        {**message, "tool_calls": [asdict(call) for call in message.get("tool_calls", ())]}
        for message in given
    ]
    offered = [
        {**tool, "parameters": json.dumps(tool["parameters"]) if "parameters" in tool else ""}
        for tool in chat.get("tools", ())
    ]
    variables = _json(chat.get("template_variables", ""))
    return {
        "chat": {**chat, "messages": messages, "tools": offered, "template_variables": variables}
    }


def _reply(message: Any) -> Reply:
    return Reply(
        message.text,
        list(message.token_ids),
        list(message.logprobs),
        [dict(zip(top.token_ids, top.logprobs, strict=True)) for top in message.top_logprobs],
        [_copy(ToolCall, call) for call in message.tool_calls],
        _FINISH_REASONS.get(message.finish_reason),
        _copy(Usage, message.usage) if message.HasField("usage") else None,
        message.reasoning,
        list(message.warnings),
    )


def generate(given: Input, settings: Settings) -> Call[Reply]:
    request = _given(settings, Settings.__optional_keys__)
    chat = {name: request.pop(name) for name in request.keys() & ChatSettings.__optional_keys__}
    request |= _input(given, chat)
    if request.get("seed") == -1:
        del request["seed"]
    for name in ("stop", "choices", "allowed_tools"):
        if isinstance(request.get(name), str):
            request[name] = [request[name]]

    formats: dict[str, Callable[[Any], Any]] = {
        "choices": lambda texts: {"texts": texts},
        "regex": str,
        "json_schema": _json,
    }
    chosen = {name: wrap(request.pop(name)) for name, wrap in formats.items() if name in request}
    if len(chosen) > 1:
        raise ValueError(f"expected one format, got {' and '.join(chosen)}")
    chosen["strict"] = request.pop("strict", None)

    if "allowed_tools" in request and not request["allowed_tools"]:
        raise ValueError('allowed_tools is empty; to allow no call, give tool_choice="none"')
    choice = request.pop("tool_choice", "auto")
    if choice not in _TOOL_MODES:
        raise ValueError(f"tool_choice must be auto, none or required; tool_name takes {choice!r}")
    tool_choice = {
        "mode": _TOOL_MODES[choice],
        "name": request.pop("tool_name", ""),
        "allowed_tools": request.pop("allowed_tools", ()),
        "one_call": request.pop("one_call", False),
    }
    return _call("Generate", request | {"format": chosen, "tool_choice": tool_choice}, _reply)


def tokenize_to_score(given: Any, model: str, chat: ChatSettings) -> list[Call[list[int]]]:
    """For a chat: the call for its tokens, and one for the prompt of a reply that it ends with."""
    settings = _given(chat, ChatSettings.__optional_keys__)
    if not _is_chat(given):
        _input(given, settings)  # which refuses them
        return []
    ends_with_reply = given[-1].get("role") == "assistant"
    # Otherwise the template would open one more reply.
    whole: Any = {"continue_final_message": ends_with_reply} | settings
    calls = [tokenize(given, model, whole)]
    if whole["continue_final_message"] and len(given) > 1:
        calls.append(tokenize(given[:-1], model, {**chat, "continue_final_message": False}))
    return calls


def score(
    given: Input, tokenized: Sequence[list[int]], model: str, weight_bits: int | None
) -> Call[Score]:
    """`tokenized` has the answers to `tokenize_to_score`."""
    prompt = tokenized[0] if tokenized else given
    request = {"model": model, "weight_bits": weight_bits, **_input(prompt, {})}
    # A reply's first token may merge with its prompt's last, and then counts as the reply's.
    reply_tokens = len(prompt) - len(os.path.commonprefix(tokenized)) if tokenized else 0
    return _call(
        "Score", request, lambda got: Score(list(got.token_ids), list(got.logprobs), reply_tokens)
    )


def tokenize(given: Input, model: str, chat: ChatSettings) -> Call[list[int]]:
    request = {
        "model": model,
        **_input(given, _given(chat, ChatSettings.__optional_keys__), "text"),
    }
    return _call("Tokenize", request, lambda got: list(got.ids))


def detokenize(ids: Sequence[int], model: str) -> Call[str]:
    return _call("Detokenize", {"model": model, "ids": ids}, lambda got: str(got.text))


def list_models() -> Call[list[Model]]:
    return _call("ListModels", {}, lambda got: [_copy(Model, model) for model in got.models])
