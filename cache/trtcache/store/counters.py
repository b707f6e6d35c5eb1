"""Adding to the counters in the index. The shortcut of `trtcache build` does so too, so keep the imports light."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import sqlite3


def add_to_counters(index: "sqlite3.Connection", amounts: Mapping[str, float]) -> None:
    query = "INSERT INTO counters VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = value + excluded.value"
    index.executemany(query, amounts.items())
