"""Signed URLs, on a mock S3 server that holds each signature to the bucket's region as Amazon's does."""

import os
import re
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import httpx
import pytest

from trtcache.store.bucket.objects import Objects

pytestmark = pytest.mark.fleet

REGION = "eu-west-1"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        signed_for = re.search(r"Credential=\w+/\d+/([^/]+)/", self.headers.get("Authorization", unquote(self.path)))[1]
        status, body = 200, b"<ListBucketResult/>" if "list-type" in self.path else b"engine"
        if signed_for != REGION:
            status = self.server.refusal
            code = "PermanentRedirect" if status == 301 else "AuthorizationHeaderMalformed"
            body = f"<Error><Code>{code}</Code><Region>{REGION}</Region></Error>".encode()
        self.send_response(status)
        if self.server.named and (status != 200 or "list-type" in self.path):
            self.send_header("x-amz-bucket-region", self.server.named if status == 200 else REGION)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_s3(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": "tests",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "settings",
    [{}, {"AWS_REGION": REGION}, {"AWS_DEFAULT_REGION": "ap-south-1"}, {"AWS_DEFAULT_REGION": REGION}],
    ids=["none", "AWS_REGION", "wrong", "right"],
)
@pytest.mark.parametrize(
    ("refusal", "named"),
    [(301, REGION), (400, REGION), (400, None), (400, "WEUR")],
    ids=["redirect", "refusal", "no header", "a header that is no region"],
)
def test_a_url_is_signed_for_the_region_that_the_bucket_is_in(mock_s3, monkeypatch, settings, refusal, named):
    mock_s3.refusal, mock_s3.named = refusal, named
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with closing(Objects("s3://engines/prod")) as objects:
        assert objects.newest_format() == 0  # A node's first call.
        url = objects.signed_url("engines/a", "a.engine")
    assert url.startswith(os.environ["AWS_ENDPOINT_URL"])
    assert httpx.get(url, trust_env=False).content == b"engine"


def test_a_bucket_in_the_default_region_needs_no_setting(mock_s3, monkeypatch):
    monkeypatch.setitem(globals(), "REGION", "us-east-1")
    mock_s3.refusal, mock_s3.named = 400, None
    with closing(Objects("s3://engines/prod")) as objects:
        objects.newest_format()
        assert httpx.get(objects.signed_url("engines/a", "a.engine"), trust_env=False).content == b"engine"


def test_no_url_is_signed_before_the_bucket_has_answered(mock_s3):
    with closing(Objects("s3://engines/prod")) as objects:
        assert objects.signed_url("engines/a", "a.engine") is None
