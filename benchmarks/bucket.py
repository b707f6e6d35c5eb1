"""Aliases on a node of a bucket that answers after 30 ms. Prints a Markdown table.

It needs weed, wrk and curl on the PATH, and the extras `dev` and `fleet`. Each figure is a median.
"""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import servers
from filling import fill, revision_files, write_aliases
from rollout import resolving
from servers import ask_each

from service import medians, print_table, row
from trtcache.store.store import move_into_bucket

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.fleet.bucket_server import NAME, BucketServer

LATENCY_SECONDS = 0.03


def start_slow_proxy(port):
    """Forward loopback connections to `port`, and delay the start of each answer. Returns the proxy's port."""

    async def copy(reader, writer, delay):
        with suppress(OSError):
            while data := await reader.read(1 << 20):
                await asyncio.sleep(delay if data.startswith(b"HTTP/1.1 ") and b" 100 " not in data[:14] else 0)
                writer.write(data)
        writer.close()

    async def connect(reader, writer):
        theirs = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, theirs[1], 0), copy(theirs[0], writer, LATENCY_SECONDS))

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return server.sockets[0].getsockname()[1]


def measure(folder, bucket):
    os.environ.update(bucket.environment())
    url = os.environ["TRTCACHE_BUCKET"]
    filled = fill(folder / "source", 50)
    assert not any(it.fault for it in move_into_bucket(folder / "source", None, url))

    def add_aliases(keys_by_name):
        def put(file):
            bucket.client.put_object(Bucket=NAME, Key=f"{url.rpartition('/')[2]}/v1/{file[0]}", Body=file[1])

        numbered = [(name, *it) for name, keys in keys_by_name.items() for it in enumerate(keys, start=1)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(put, [file for it in numbered for file in revision_files(*it, filled.record).items()]))

    def rate(server, names):
        return lambda: servers.wrk(folder, server.url, connections=16, seconds=2, paths=resolving(names))["requests"]

    def node(name):
        return servers.trtcache(folder / name, f"--bucket={url}")

    slow = f"http://127.0.0.1:{start_slow_proxy(int(bucket.url.rpartition(':')[2]))}"
    os.environ.update(AWS_ENDPOINT_URL=slow, AWS_ENDPOINT_URL_S3=slow)
    aliases = {f"model-{it}": [filled.keys[it % 40]] for it in range(1000)}
    add_aliases(dict(list(aliases.items())[:600]))
    with node("first") as server, ThreadPoolExecutor() as pool:
        hit = ("POST", "/engines", filled.requests[0])
        ask_each(server.url, [hit])
        deleting, beside = pool.submit(ask_each, server.url, [("DELETE", f"/engines/{filled.keys[-1]}", None)]), []
        while not deleting.done():
            beside += ask_each(server.url, [hit])
            time.sleep(0.02)
        yield (
            "The slowest hit beside a new node's first DELETE, 600 aliases",
            "not delayed",
            f"{max(beside):.3f} s",
            f"{deleting.result()[0]:.1f} s, the DELETE",
            "",
        )
        listing = statistics.median(ask_each(server.url, [("GET", "/aliases", None)] * 5))
        yield "`GET /aliases`, 600 aliases", "< 1 s", f"{listing:.2f} s", "", ""
    with node("second") as server:
        yield (
            "The same as a new node's first request",
            "",
            f"{ask_each(server.url, [('GET', '/aliases', None)])[0]:.2f} s",
            "",
            "",
        )

    add_aliases(dict(list(aliases.items())[600:]))
    write_aliases(folder / "alone", fill(folder / "alone", 50).record, aliases)
    with node("third") as server, servers.trtcache(folder / "alone") as alone:
        for it in (server, alone):
            ask_each(it.url, [("GET", path, None) for path in ["/aliases", *resolving(aliases)]])
        rates = medians(rate(server, aliases), rate(alone, aliases))
    yield row("Resolving on a warm node, over 1,000 aliases", "≥ 0.8", *rates, "no bucket", "{:,.0f}/s")

    add_aliases({"long": filled.keys[:2] * 1500, "short": filled.keys[:2] * 5})
    with node("fourth") as server:
        ask_each(server.url, [("GET", path, None) for path in ["/aliases", *resolving(["long", "short"])]])
        rates = medians(rate(server, ["long"]), rate(server, ["short"]), rounds=3)
    yield row("Resolving an alias with 3,000 revisions", "≤ 1.5", *(1000 / it for it in rates), "10", "{:.3f} ms")


def main():
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    with tempfile.TemporaryDirectory() as folder, BucketServer(Path(folder)) as bucket:
        print_table(measure(Path(folder), bucket))


if __name__ == "__main__":
    main()
