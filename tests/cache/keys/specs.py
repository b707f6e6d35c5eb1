"""Planning requests against a fixed target."""

import json

from tests.cache.graph.models import parse, ramp, summary_of
from trtcache.keys.resolve import resolve_build
from trtcache.request import BuildRequest, load_json_object, validate
from trtcache.target import AvailableTarget

AVAILABLE = AvailableTarget(
    backend="tensorrt-rtx", version="1.7.1.5", compute_capability=["8.6", "8.9", "12.0"], platform="linux-x86_64"
)
DIGEST = "sha256:" + "a" * 64
OTHER_DIGEST = "sha256:" + "b" * 64
PROFILES = [{"x": {"min": [1, 4], "opt": [2, 4], "max": [8, 4]}}]


def dense(batch="batch", inner="a", gain=1):
    text = f"g (float[{batch}, 4] x) => (float[{batch}, 4] y) {{ {inner} = MatMul(x, w) y = Relu({inner}) }}"
    return summary_of(parse(text, w=ramp(4, 4) * gain))


def request(options=None, **parts):
    body = json.dumps({"model": DIGEST, "options": options or {}} | parts)
    return validate(BuildRequest, load_json_object(body.encode(), "The body"))


def spec(summary, options=None, available=AVAILABLE, **parts):
    return resolve_build(request(options, **parts), summary, available)
