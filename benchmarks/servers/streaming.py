"""Many replies at once, each of 50 tokens a second, in the mode `messages-tuple`.

This process plays the provider. Once every run has connected, it writes each its tokens on time, whether or not the
server keeps up. A token's delay runs from that write until its event has been read here. The readers only note when
bytes come, and parse them afterwards, so that they leave the cores to the server. CPU time is that of the server's
processes and of PostgreSQL's, from the first token until the last stream ends. So only one server runs at a time.
"""

import asyncio
import json
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from statistics import median
from typing import NamedTuple

import h11
import httpx
import psutil
import psycopg
from langgraph_sdk.sse import BytesLineDecoder, SSEDecoder

from benchmarks import talker
from benchmarks.command import Bench
from benchmarks.report import POSTGRES, SQLITE, Invalid, Result
from benchmarks.servers import measures
from benchmarks.servers.contenders import Contenders, Running
from benchmarks.servers.targets import against

FEW, MANY = 20, 100
_GAP_SECONDS = 1 / 50
_PATIENCE_SECONDS = 180


class Sample(NamedTuple):
    """Milliseconds: of CPU time for each token, and of the median token's delay."""

    cpu: float
    delay: float


class _Provider:
    """Writes each connection its tokens. A token's text is its place in `written_at`."""

    def __init__(self, streams: int, tokens: int) -> None:
        self.all_connected = asyncio.Barrier(streams + 1)
        self.written_at: list[float] = []
        self.replies: list[list[int]] = []
        self._tokens = tokens

    async def reply(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.replies.append(reply := [])
        await self.all_connected.wait()
        began = time.perf_counter() + random.uniform(0, _GAP_SECONDS)
        for number in range(self._tokens):
            await asyncio.sleep(began + number * _GAP_SECONDS - time.perf_counter())
            reply.append(len(self.written_at))
            self.written_at.append(time.perf_counter())
            writer.write(b"%d\n" % reply[-1])
        writer.close()


async def _read_stream(server: Running, thread: str, port: int) -> Iterator[tuple[int, float]]:
    """Stream a run to its end. Return its tokens, each with the time at which it came."""
    url, http, arrivals = httpx.URL(server.url), h11.Connection(h11.CLIENT), []
    input = {"messages": [{"role": "user", "content": str(port)}]}
    body = json.dumps({"assistant_id": "agent", "input": input, "stream_mode": ["messages-tuple"]}).encode()
    headers = {"host": url.netloc.decode(), "connection": "close", "content-type": "application/json"}
    headers["content-length"] = str(len(body))
    request = h11.Request(method="POST", target=f"/threads/{thread}/runs/stream", headers=list(headers.items()))
    reader, writer = await asyncio.open_connection(url.host, url.port)
    writer.writelines([http.send(request), http.send(h11.Data(body))])
    while data := await reader.read(2**20):
        arrivals.append((data, time.perf_counter()))
    writer.close()
    return _tokens_in(http, arrivals)


def _tokens_in(http: h11.Connection, arrivals: list[tuple[bytes, float]]) -> Iterator[tuple[int, float]]:
    lines, events = BytesLineDecoder(), SSEDecoder()
    for data, at in arrivals:
        http.receive_data(data)
        while isinstance(read := http.next_event(), h11.Response | h11.Data):
            for line in lines.decode(bytes(read.data)) if isinstance(read, h11.Data) else ():
                if (part := events.decode(bytes(line).rstrip(b"\n"))) and part.event == "messages":
                    message, _ = part.data
                    yield from ((int(token), at) for token in message["content"].split())


def cpu_seconds(*parents: psutil.Process) -> float:
    """Add up the CPU time of these processes and their descendants, including those that have ended."""
    total = 0.0
    for process in (it for parent in parents for it in (parent, *parent.children(recursive=True))):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def postmaster_of(bench: Bench) -> psutil.Process:
    with psycopg.connect(bench.new_postgres()) as connection:
        return psutil.Process(psutil.Process(connection.info.backend_pid).ppid())


async def sample(server: Running, postmaster: psutil.Process, streams: int, tokens: int) -> Sample:
    async with measures.client_of(server) as client:
        threads = [(await client.threads.create())["thread_id"] for _ in range(streams)]
    provider = _Provider(streams, tokens)
    listener = await asyncio.start_server(provider.reply, "127.0.0.1", 0, backlog=streams)
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            port = listener.sockets[0].getsockname()[1]
            reading = asyncio.gather(*(_read_stream(server, thread, port) for thread in threads))
            await provider.all_connected.wait()
            before = cpu_seconds(server.process, postmaster)
            unparsed = await reading
    except TimeoutError:
        raise Invalid(f"{streams} streams did not all begin and end:\n{server.log.read_text()[-2000:]}") from None
    finally:
        listener.close()
    cpu, read = cpu_seconds(server.process, postmaster) - before, list(map(list, unparsed))
    if sorted([token for token, _ in stream] for stream in read) != sorted(provider.replies):
        raise Invalid(
            f"{server.process.args} was to pass on {tokens} tokens in each stream, and in order. They had "
            f"{sorted(map(len, read))}.\n{server.log.read_text()[-2000:]}"
        )
    delay = median(at - provider.written_at[token] for stream in read for token, at in stream)
    return Sample(1000 * cpu / (streams * tokens), 1000 * delay)


async def measure(bench: Bench) -> list[Result]:
    contenders, postmaster = Contenders(bench, talker, runs_at_once=MANY), postmaster_of(bench)
    cpu, few, many = (defaultdict[str, list[float]](list) for _ in range(3))
    tokens, names = 100 if bench.short else 250, [*contenders.launches, *contenders.several]
    for _ in range(1 if bench.short else 2):
        for name in random.sample(names, len(names)):
            with contenders.prepared(name)() as server:
                await measures.listening(server)
                await sample(server, postmaster, FEW, 10)  # To warm it up.
                taken = await sample(server, postmaster, FEW, tokens)
                cpu[name].append(taken.cpu)
                few[name].append(taken.delay)
                if not many[name]:  # It takes half a minute, and is already the median of thousands of tokens.
                    many[name].append((await sample(server, postmaster, MANY, tokens)).delay)
    return [
        *against(f"{FEW} streams, CPU a token", "ms", cpu, {SQLITE: 1.0, POSTGRES: 1.1}),
        *against(f"{FEW} streams, median delay", "ms", few, {SQLITE: 1.0, POSTGRES: 1.1}),
        *against(f"{MANY} streams, median delay", "ms", many, {SQLITE: 0.1, POSTGRES: 0.3}),
    ]
