"""An HTTP client for floods, which costs far less than the server does."""

import asyncio
import json


class Connection:
    """Connects when it needs to."""

    def __init__(self, server):
        self.address = server.url.removeprefix("http://").split(":")
        self.reader = self.writer = None

    async def send(self, path, fields=None, key=None):
        if self.writer is None:
            self.reader, self.writer = await asyncio.open_connection(*self.address)
        body = fields if isinstance(fields, bytes) else json.dumps(fields).encode()
        head = f"POST {path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n"
        if fields is None:
            head, body = f"GET {path} HTTP/1.1\r\n", b""
        if key:
            head += f"Authorization: Bearer {key}\r\n"
        self.writer.write(f"{head}\r\n".encode() + body)

    async def read_head(self):
        self.head = await self.reader.readuntil(b"\r\n\r\n")
        return int(self.head[9:12])

    async def read_body(self):
        _, has_length, rest = self.head.partition(b"Content-Length: ")
        if has_length:
            body = await self.reader.readexactly(int(rest.split(b"\r")[0]))
        else:
            body, size = b"", None
            while size != 0:
                size = int(await self.reader.readline(), 16)
                body += (await self.reader.readexactly(size + 2))[:-2]
        if b"Connection: close" in self.head:
            self.drop()
        return body

    async def ask(self, path, fields=None, key=None):
        await self.send(path, fields, key)
        return await self.read_head(), await self.read_body()

    def drop(self):
        if self.writer is not None:
            self.writer.transport.abort()
        self.writer = None
