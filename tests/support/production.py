"""A production engine with every kind of stored file, and what must hold after damage to any other file."""

import io
from contextlib import suppress

from tests.support.desk import Order
from trtcache.aliases import Node
from trtcache.errors import NotFoundError

READS = {
    "info": lambda desk, key: desk.files.info(key).file,
    "log": lambda desk, key: desk.files.log(key).file,
    "table": lambda desk, key: io.BytesIO(desk.files.table(key)),
}
# The folder and the ending of each file but the engine, and what is lost with it.
SIDE_FILES = [
    ("engines", "/manifest.json", None),
    ("engines", "/manifest.json.bak", None),
    ("engines", "/engine_info_", "info"),
    ("engines", "/build.log", "log"),
    ("calibration", ".cache", "table"),
    ("calibration", "/manifest.json", "table"),
    ("aliases", "/alias.json", None),
    ("aliases", "/alias.json.bak", None),
    ("labels", ".json", None),
    ("statistics", "", None),
    ("blobs", "", None),
]


def matching(names, ending):
    return next(it for it in sorted(names) if it.endswith(ending) or (ending.endswith("_") and ending in it))


def readable(desk, key):
    contents = {}
    for name, read in READS.items():
        with suppress(NotFoundError), read(desk, key) as file:
            contents[name] = file.read()
    return contents


class Production:
    """Only an alias protects the engine."""

    def __init__(self, desk):
        self.order = Order("int8", labels={"team": "a"})
        self.key = desk.build(self.order).key
        desk.service.aliases.set("detector:prod", [self.key])
        self.engine, self.files = desk.engine(self.key), readable(desk, self.key)

    def assert_only_loss_is(self, desk, lost):
        assert desk.service.aliases.resolve("detector:prod", Node())[0].key == self.key
        assert readable(desk, self.key) == {name: it for name, it in self.files.items() if name != lost}
        desk.store.prune(unused_for=0)
        assert desk.engine(self.key) == self.engine

        assert desk.submit(self.order).cached
        desk.work()
        assert readable(desk, self.key).keys() == self.files.keys() - {lost} | {"table"}
        list(desk.store.verify())
        desk.assert_whole()
        assert desk.engine(self.key) == self.engine
