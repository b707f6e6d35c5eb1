"""The tables and queries of the index: listings, sizes, last uses, counters and model summaries."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtcache.store.disk.layout import shard_of
from trtcache.store.disk.locks import Locks
from trtcache.store.index.database import Database
from trtcache.store.index.listing import DIGESTS, NAME, PART, WORDS, AnyOf, Position, Query
from trtcache.store.kinds import Kind
from trtcache.store.names import is_key

_VERSION = 2
_SCHEMA = (
    "CREATE TABLE items (kind TEXT, key TEXT, size INTEGER, used INTEGER, PRIMARY KEY (kind, key)) WITHOUT ROWID",
    "CREATE INDEX items_by_use ON items (kind, used, key)",
    "CREATE TABLE totals (kind TEXT PRIMARY KEY, count INTEGER, size INTEGER) WITHOUT ROWID",
    "CREATE TRIGGER added AFTER INSERT ON items BEGIN INSERT INTO totals VALUES (new.kind, 1, new.size)"
    " ON CONFLICT (kind) DO UPDATE SET count = count + 1, size = size + new.size; END",
    "CREATE TRIGGER removed AFTER DELETE ON items BEGIN"
    " UPDATE totals SET count = count - 1, size = size - old.size WHERE kind = old.kind; END",
    "CREATE TABLE engines (key TEXT PRIMARY KEY, created INTEGER NOT NULL, calibration TEXT) WITHOUT ROWID",
    "CREATE INDEX engines_by_age ON engines (created, key)",
    "CREATE INDEX engines_by_table ON engines (calibration) WHERE calibration NOT NULL",
    "CREATE TABLE tags (key TEXT, tag TEXT, created INTEGER NOT NULL, PRIMARY KEY (key, tag)) WITHOUT ROWID",
    "CREATE INDEX tags_by_age ON tags (tag, created, key)",
    "CREATE TABLE shards (path TEXT PRIMARY KEY, seen INTEGER) WITHOUT ROWID",
    "CREATE TABLE counters (name TEXT PRIMARY KEY, value REAL) WITHOUT ROWID",
    "CREATE TABLE summaries (id TEXT PRIMARY KEY, summary BLOB NOT NULL)",
)
_MAX_SUMMARIES = 200_000
_BATCH = 256


@dataclass(frozen=True)
class ListedEntry:
    created: int
    tags: set[str]
    calibration: str | None


@dataclass(frozen=True)
class Item:
    kind: Kind
    key: str
    size: int
    used: int  # The unit is nanoseconds since 1970.
    listed: ListedEntry | None = None  # Only an entry whose manifest can be read has this.


class Index:
    def __init__(self, path: Path, locks: Locks, scan: Callable[[dict[str, int]], Iterable[Item]]) -> None:
        """`scan` fills a new index. It yields every item, and adds each shard folder's time to its argument."""
        self._scan = scan
        self._database = Database(path, locks.index(), _VERSION, self._fill)

    def open(self) -> None:
        self._database.read(lambda _: None)

    def close(self) -> None:
        self._database.close()

    def update(self, kind: Kind, keys: Iterable[str], read: Callable[[Kind, str], Item | None]) -> None:
        """Replace the rows of these items. `read` runs in the transaction, so the last writer sees the last change."""

        def replace(db: sqlite3.Connection) -> None:
            for key in keys:
                _delete(db, kind, key)
                if item := read(kind, key):
                    _insert(db, item)

        self._database.write(replace)

    def keys(self, kind: Kind, prefix: str) -> set[str]:
        query = "SELECT key FROM items WHERE kind = ? AND key BETWEEN ? AND ?"
        return {key for (key,) in self._rows(query, (kind, prefix, f"{prefix}g"), (is_key,))}

    def shard_times(self) -> dict[str, int]:
        return dict(self._rows("SELECT path, seen FROM shards", (), (bool, _is_count)))

    def note_shard(self, path: str, seen: int) -> None:
        self._database.write(lambda db: db.execute("REPLACE INTO shards VALUES (?, ?)", (path, seen)))

    def page(self, query: Query, before: Position | None, limit: int) -> list[Position]:
        """The entries that match the query, newest first."""
        source, arguments = _matching(query)
        text = f"SELECT created, key FROM {source} AND (created, key) < (?, ?) ORDER BY created DESC, key DESC LIMIT ?"
        start = before or (2**63 - 1, "")
        rows = self._rows(text, (*arguments, *start, limit), (_is_count, is_key))
        return [row for row in rows if row < start]  # A damaged B-tree must not make a listing loop.

    def matches(self, query: Query) -> int:
        """The number of entries that match the query."""
        source, arguments = _matching(query)
        return int(self._rows(f"SELECT count(*) FROM {source}", tuple(arguments), (_is_count,))[0][0])

    def least_used(self, kind: Kind, smallest: int = 0) -> Iterator[tuple[int, str]]:
        """Yield the last use and the key of each item, oldest first. An item may have been used since."""
        query = "SELECT used, key FROM items WHERE kind = ? AND size >= ? AND (used, key) > (?, ?)"
        query += " ORDER BY used, key LIMIT ?"
        after = (-1, "")
        while rows := self._rows(query, (kind, smallest, *after, _BATCH), (_is_count, is_key)):
            yield from rows
            if rows[-1] <= after:  # Only a damaged B-tree is out of order.
                return
            after = rows[-1]

    def keys_without(self, tag: str) -> list[str]:
        if self.matches(Query({tag})) == self.matches(Query()):  # Counting is much faster than the search below.
            return []
        query = "SELECT key FROM engines AS it WHERE NOT EXISTS (SELECT 1 FROM tags WHERE key = it.key AND tag = ?)"
        return [key for (key,) in self._rows(query, (tag,), (is_key,))]

    def users_of_table(self, key: str) -> set[str]:
        return {user for (user,) in self._rows("SELECT key FROM engines WHERE calibration = ?", (key,), (is_key,))}

    def totals(self) -> dict[str, tuple[int, int]]:
        """The number of items and their bytes, by kind."""
        rows = self._rows("SELECT kind, count, size FROM totals", (), (bool, _is_count, _is_count))
        return {kind: (count, size) for kind, count, size in rows}

    def check(self, *, thoroughly: bool = False) -> None:
        """Rebuild the index if its sums are wrong. SQLite has no checksums, and a wrong size would cause evictions."""

        def compare(db: sqlite3.Connection) -> None:
            db.execute("BEGIN")  # Both queries must see the same state.
            sums = db.execute("SELECT kind, count(*), total(size) FROM items GROUP BY kind").fetchall()
            if set(sums) != set(db.execute("SELECT kind, count, size FROM totals WHERE count != 0 OR size != 0")):
                raise sqlite3.DatabaseError("its sizes do not add up")
            if thoroughly:
                _check_integrity(db, "1")

        self._database.read(compare)

    def check_users_of_tables(self) -> None:
        """Rebuild the index if a reference to a calibration table is damaged, which would make it look unused."""
        self._database.read(lambda db: _check_integrity(db, "engines"))

    def counters(self) -> dict[str, float]:
        return dict(self._rows("SELECT name, value FROM counters", (), (bool, _is_amount)))

    def count(self, amounts: Mapping[str, float]) -> None:
        query = "INSERT INTO counters VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = value + excluded.value"
        self._database.write(lambda db: db.executemany(query, amounts.items()))

    def summary(self, identity: str) -> bytes | None:
        rows = self._rows("SELECT summary FROM summaries WHERE id = ?", (identity,), (lambda it: type(it) is bytes,))
        return rows[0][0] if rows else None

    def summary_ids(self) -> list[str]:
        return [identity for (identity,) in self._rows("SELECT id FROM summaries", (), (is_key,))]

    def put_summary(self, identity: str, summary: bytes) -> None:
        def add(db: sqlite3.Connection) -> None:
            newest = db.execute("REPLACE INTO summaries VALUES (?, ?)", (identity, summary)).lastrowid
            db.execute("DELETE FROM summaries WHERE rowid <= ?", ((newest or 0) - _MAX_SUMMARIES,))

        self._database.write(add)

    def _rows(self, query: str, arguments: tuple[object, ...], checks: tuple[Callable[[Any], bool], ...]) -> list[Any]:
        def fetch(db: sqlite3.Connection) -> list[Any]:
            rows = db.execute(query, arguments).fetchall()
            if not all(check(value) for row in rows for check, value in zip(checks, row, strict=True)):
                raise sqlite3.DatabaseError("it holds an impossible value")
            return rows

        return self._database.read(fetch)

    def _fill(self, db: sqlite3.Connection) -> None:
        for statement in _SCHEMA:
            db.execute(statement)
        shard_times: dict[str, int] = {}
        for item in self._scan(shard_times):
            _insert(db, item)
        db.executemany("REPLACE INTO shards VALUES (?, ?)", shard_times.items())


def _matching(query: Query) -> tuple[str, list[str]]:
    """The FROM and WHERE clauses for a query, and their arguments."""
    # Sorting puts the most selective kinds of tag first: digest, graph_hash, then label.
    arguments = sorted(query.tags)
    clauses = ["tags AS it WHERE tag = ?" if arguments else "engines AS it WHERE 1"]
    clauses += ["EXISTS (SELECT 1 FROM tags WHERE key = it.key AND tag = ?)"] * (len(arguments) - 1)
    if query.without:
        clauses.append("it.key NOT IN (SELECT value FROM json_each(?))")
        arguments.append(json.dumps(list(query.without)))
    for condition in query.conditions:
        alternatives = list(_alternatives(condition))
        clauses.append(f"({' OR '.join(clause for clause, _ in alternatives) or '0'})")
        arguments += [argument for _, argument in alternatives]
    return " AND ".join(clauses), arguments


def _alternatives(condition: AnyOf) -> Iterator[tuple[str, str]]:
    """One SQL expression, with its argument, for each way to meet a condition."""

    def has_text(prefix: str, table: str) -> str:
        text = f"{_starts_with(prefix)} AND instr(substr(tag, {len(prefix) + 1}), ?)"
        return f"EXISTS (SELECT 1 FROM tags WHERE key = {table}.key AND {text})"

    if condition.keys:
        yield "it.key IN (SELECT value FROM json_each(?))", json.dumps(list(condition.keys))
    if word := condition.word:
        yield "instr(it.key, ?) = 1", word
        yield has_text(WORDS, "it"), word
        parts = f"SELECT substr(tag, {len(PART) + 1}) FROM tags AS whole WHERE {_starts_with(PART)}"
        yield f"it.key IN ({parts} AND {has_text(NAME, 'whole')})", word
    if condition.is_in_digests:
        yield has_text(DIGESTS, "it"), word
    if condition.tags:
        tags = json.dumps(list(condition.tags))
        yield "it.key IN (SELECT key FROM tags WHERE tag IN (SELECT value FROM json_each(?)))", tags


def _starts_with(prefix: str) -> str:
    """A prefix ends in a colon, and a semicolon is the next character, so this range can use an index."""
    return f"tag > '{prefix}' AND tag < '{prefix[:-1]};'"


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value >= 0


def _is_amount(value: object) -> bool:
    return isinstance(value, float) and 0 <= value < 2**63


def _check_integrity(db: sqlite3.Connection, scope: str) -> None:
    if (fault := db.execute(f"PRAGMA integrity_check({scope})").fetchone()[0]) != "ok":
        raise sqlite3.DatabaseError(fault)


def _insert(db: sqlite3.Connection, item: Item) -> None:
    db.execute("INSERT INTO items VALUES (?, ?, ?, ?)", (item.kind, item.key, item.size, max(item.used, 0)))
    # The placeholder time 1 matches no folder, so `reconcile` reads this shard again even if it is deleted.
    db.execute("INSERT OR IGNORE INTO shards VALUES (?, 1)", (shard_of(item.kind, item.key),))
    if listed := item.listed:
        db.execute("INSERT INTO engines VALUES (?, ?, ?)", (item.key, listed.created, listed.calibration))
        db.executemany("INSERT INTO tags VALUES (?, ?, ?)", [(item.key, tag, listed.created) for tag in listed.tags])


def _delete(db: sqlite3.Connection, kind: Kind, key: str) -> None:
    db.execute("DELETE FROM items WHERE kind = ? AND key = ?", (kind, key))
    if kind == "engines":
        db.execute("DELETE FROM engines WHERE key = ?", (key,))
        db.execute("DELETE FROM tags WHERE key = ?", (key,))
