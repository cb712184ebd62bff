"""The client for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import Self, TypeVar, Unpack

import grpc

from bitsift import _messages
from bitsift._connection import Attempts, Connection
from bitsift._types import ChatSettings, Input, Message, Model, Reply, Score, Settings

T = TypeVar("T")


class AsyncClient(Connection):
    """Make it in the event loop that uses it. A call that fails raises `bitsift.Error`."""

    _grpc = grpc.aio

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def stream(
        self,
        prompt: Input,
        *,
        timeout: float | None = None,
        request_id: str = "",
        **settings: Unpack[Settings],
    ) -> AsyncGenerator[Reply, None]:
        """Continues a text or token ids, or answers messages. Closing it cancels the request."""
        call = _messages.generate(prompt, settings)
        attempts = self._attempts(timeout, request_id)
        while True:
            pieces = self._channel.unary_stream(call.path)(call.request, **attempts.options())
            try:
                async for piece in pieces:
                    attempts.begin()
                    reply = call.read(piece)
                    if reply.finish_reason:
                        attempts.hear(await pieces.trailing_metadata())
                    reply.request_id = attempts.request_id
                    yield reply
                return
            except grpc.RpcError as failure:
                await asyncio.sleep(attempts.pause_after(failure))
            finally:
                pieces.cancel()

    async def generate(
        self,
        prompt: Input,
        *,
        timeout: float | None = None,
        request_id: str = "",
        **settings: Unpack[Settings],
    ) -> Reply:
        """All that `stream` gives, as one reply."""
        reply = Reply()
        async for piece in self.stream(prompt, timeout=timeout, request_id=request_id, **settings):
            reply.append(piece)
        return reply

    async def score(
        self,
        prompt: Input,
        *,
        model: str = "",
        weight_bits: int | None = None,
        timeout: float | None = None,
        request_id: str = "",
        **chat: Unpack[ChatSettings],
    ) -> Score:
        """Scores a text, token ids, or messages as the model's template writes them."""
        attempts = self._attempts(timeout, request_id)
        calls = _messages.tokenize_to_score(prompt, model, chat)
        tokenized = [await self._ask(call, attempts) for call in calls]
        score = await self._ask(_messages.score(prompt, tokenized, model, weight_bits), attempts)
        score.request_id = attempts.request_id
        return score

    async def tokenize(
        self,
        text: str | Sequence[Message],
        *,
        model: str = "",
        timeout: float | None = None,
        request_id: str = "",
        **chat: Unpack[ChatSettings],
    ) -> list[int]:
        attempts = self._attempts(timeout, request_id)
        return await self._ask(_messages.tokenize(text, model, chat), attempts)

    async def detokenize(
        self,
        ids: Sequence[int],
        *,
        model: str = "",
        timeout: float | None = None,
        request_id: str = "",
    ) -> str:
        return await self._ask(
            _messages.detokenize(ids, model), self._attempts(timeout, request_id)
        )

    async def models(self, *, timeout: float | None = None, request_id: str = "") -> list[Model]:
        return await self._ask(_messages.list_models(), self._attempts(timeout, request_id))

    async def _ask(self, call: _messages.Call[T], attempts: Attempts) -> T:
        while True:
            try:
                sent = self._channel.unary_unary(call.path)(call.request, **attempts.options())
                response = await sent
                attempts.hear(await sent.trailing_metadata())
                return call.read(response)
            except grpc.RpcError as failure:
                await asyncio.sleep(attempts.pause_after(failure))
