"""Between the package's types and the service's messages."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from importlib.resources import files
from typing import Any, Generic, TypeVar

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from bitsift._types import Input, Model, Prompt, Reply, Score, Settings, Tool, ToolCall, Usage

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


def _input(given: Any, tools: Sequence[Tool] = (), text: str = "prompt") -> dict[str, Any]:
    if isinstance(given, str) or len(given) == 0 or not isinstance(given[0], Mapping):
        if tools:
            raise ValueError("tools need a list of messages, not a prompt")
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
        for tool in tools
    ]
    return {"chat": {"messages": messages, "tools": offered}}


def _reply(message: Any) -> Reply:
    return Reply(
        message.text,
        list(message.token_ids),
        list(message.logprobs),
        [dict(zip(top.token_ids, top.logprobs, strict=True)) for top in message.top_logprobs],
        [_copy(ToolCall, call) for call in message.tool_calls],
        _FINISH_REASONS.get(message.finish_reason),
        _copy(Usage, message.usage) if message.HasField("usage") else None,
    )


def generate(given: Input, settings: Settings) -> Call[Reply]:
    if unknown := settings.keys() - Settings.__optional_keys__:
        raise TypeError(f"there is no setting {min(unknown)}")
    request: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    request |= _input(given, request.pop("tools", ()))
    if request.get("seed") == -1:
        del request["seed"]
    for name in ("stop", "choices"):
        if isinstance(request.get(name), str):
            request[name] = [request[name]]

    formats: dict[str, Callable[[Any], Any]] = {
        "choices": lambda texts: {"texts": texts},
        "regex": str,
        "json_schema": lambda schema: schema if isinstance(schema, str) else json.dumps(schema),
    }
    chosen = {name: wrap(request.pop(name)) for name, wrap in formats.items() if name in request}
    if len(chosen) > 1:
        raise ValueError(f"expected one format, got {' and '.join(chosen)}")

    choice = request.pop("tool_choice", "auto")
    if choice not in _TOOL_MODES:
        raise ValueError(f"tool_choice must be auto, none or required; tool_name takes {choice!r}")
    tool_choice = {
        "mode": _TOOL_MODES[choice],
        "name": request.pop("tool_name", ""),
        "one_call": request.pop("one_call", False),
    }
    return _call("Generate", request | {"format": chosen, "tool_choice": tool_choice}, _reply)


def score(prompt: Prompt, model: str, weight_bits: int | None) -> Call[Score]:
    request = {"model": model, "weight_bits": weight_bits, **_input(prompt)}
    return _call("Score", request, lambda got: Score(list(got.token_ids), list(got.logprobs)))


def tokenize(given: Input, model: str, tools: Sequence[Tool]) -> Call[list[int]]:
    request = {"model": model, **_input(given, tools, "text")}
    return _call("Tokenize", request, lambda got: list(got.ids))


def detokenize(ids: Sequence[int], model: str) -> Call[str]:
    return _call("Detokenize", {"model": model, "ids": ids}, lambda got: str(got.text))


def list_models() -> Call[list[Model]]:
    return _call("ListModels", {}, lambda got: [_copy(Model, model) for model in got.models])
