"""Nodes in this process that share a bucket. No periodic task runs, so a test decides when each hears of the others."""

import io
import os
from contextlib import ExitStack, closing, contextmanager, suppress
from types import SimpleNamespace
from unittest.mock import patch

from botocore.awsrequest import AWSResponse
from urllib3 import HTTPResponse

from tests.fleet.bucket_server import NAME
from tests.support.desk import Desk, quick_folder, recording
from trtcache.store.bucket.prune import BucketPruner
from trtcache.store.outage import BucketDownError
from trtcache.store.store import Store


class Node(Desk):
    def replay(self, settings, job, folder, is_wanted):
        """As a real worker, it has the directory and not the bucket."""
        self.builds += 1
        with closing(Store(self.layout.cache_dir)) as directory:
            worker = SimpleNamespace(store=directory, builds=0, padding=self.padding)
            return Desk.replay(worker, settings, job, folder, is_wanted)

    def has_engine(self, key):
        return any(self.layout.entry(key).glob("*.engine"))

    @contextmanager
    def requests(self):
        """The calls that it makes of the bucket, each as its operation and parameters."""
        calls = []
        with self._listening("before-parameter-build", lambda model, params, **_: calls.append((model.name, params))):
            yield calls

    def intercepted(self, answer):
        """Each request goes to `answer` first. That gives a status and a body, or None to let the server have it."""

        def intercept(request, **_):
            if (given := answer(request)) is None:
                return None
            body = io.BytesIO(b"" if request.method == "HEAD" else given[1])
            return AWSResponse(request.url, given[0], {}, HTTPResponse(body, preload_content=False))

        return self._listening("before-send", intercept)

    @contextmanager
    def _listening(self, event, listener):
        objects = self.tier.objects
        emitters = [client.meta.events for client in (objects._client, objects.transfer_client)]
        for it in emitters:
            it.register(f"{event}.s3", listener)
        try:
            yield
        finally:
            for it in emitters:
                it.unregister(f"{event}.s3", listener)

    def run_periodic_tasks(self):
        for task in self.tier.periodic_tasks():
            with suppress(BucketDownError):  # as a server, which logs it and goes on
                task()

    def prune_bucket(self):
        return BucketPruner(self.directory, self.tier, 0).run(dry_run=False)


def refusal(status, code):
    return status, f"<Error><Code>{code}</Code></Error>".encode()


class Fleet:
    def __init__(self, server, folder, stack):
        self.environment = server.environment()
        self.url = self.environment["TRTCACHE_BUCKET"]
        self.folder = folder
        self._client = server.client
        self._root = f"{self.url.rpartition('/')[2]}/v1/"
        self._stack = stack

    def node(self, name=None, **settings):
        (folder := self.folder / (name or f"node-{len(os.listdir(self.folder))}")).mkdir(exist_ok=True)  # noqa: PTH208
        node = Node(folder, **{"bucket": self.url} | settings)
        self._stack.callback(node.__exit__)
        return node.__enter__()

    def names(self, prefix=""):
        found = self._client.list_objects_v2(Bucket=NAME, Prefix=self._root + prefix).get("Contents", [])
        return [it["Key"].removeprefix(self._root) for it in found]

    def name(self, prefix, ending):
        (name,) = [name for name in self.names(prefix) if name.endswith(ending)]
        return name

    def read(self, name):
        return self._client.get_object(Bucket=NAME, Key=self._root + name)["Body"].read()

    def write(self, name, data):
        self._client.put_object(Bucket=NAME, Key=self._root + name, Body=data)

    def flip(self, name):
        data = bytearray(self.read(name))
        data[len(data) // 2] ^= 1
        self.write(name, bytes(data))

    def delete(self, name):
        self._client.delete_object(Bucket=NAME, Key=self._root + name)


@contextmanager
def fleet_on(server):
    recording()
    with quick_folder() as folder, patch.dict(os.environ, server.access), ExitStack() as stack:
        yield Fleet(server, folder, stack)
