"""Compares a directory of part files with DuckDB's output. Usage: compare.py ndjson-bag|ordered-csv EXPECTED_FILE OUT_DIR

Records are compared as text, since reading them into typed columns would accept "1" for 1, or an extra field.
Neither comparison needs the data to fit in memory.
"""

import hashlib
import sys
from itertools import zip_longest
from pathlib import Path

import duckdb


def compare_ndjson_bag(expected_path: Path, parts: list[Path]) -> str | None:
    db = duckdb.connect(config={"memory_limit": "2GB", "preserve_insertion_order": False})
    for name, files in ("expected", [expected_path]), ("actual", parts):
        db.sql(f"CREATE VIEW {name} AS SELECT json::VARCHAR AS line FROM read_ndjson_objects({[str(f) for f in files]})")
    differences = db.sql("""
        SELECT line, sum(weight) AS surplus, count(*) OVER ()
        FROM (SELECT line, 1 AS weight FROM actual UNION ALL SELECT line, -1 FROM expected)
        GROUP BY line HAVING surplus <> 0 LIMIT 5""").fetchall()
    if not differences:
        return None
    examples = (f"  {abs(n)} too {'many' if n > 0 else 'few'} of {line}" for line, n, _ in differences)
    return "\n".join([f"Distinct records that differ: {differences[0][2]}.", *examples])


def open_bodies(files: list[Path]):
    for path in files:
        with path.open("rb") as file:
            file.readline()
            yield file


def read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.readline()


def compute_digest(files: list[Path]) -> bytes:
    state = hashlib.sha256()
    for body in open_bodies(files):
        while block := body.read(1 << 20):
            state.update(block)
    return state.digest()


def compare_ordered_csv(expected_path: Path, parts: list[Path]) -> str | None:
    for part in parts:
        if read_header(part) != read_header(expected_path):
            return f"{part.name} has the header {read_header(part)}, expected {read_header(expected_path)}."
    if compute_digest([expected_path]) == compute_digest(parts):
        return None
    # Row-by-row comparison is slow, so it runs only to locate a mismatch.
    rows = [(row for body in open_bodies(files) for row in body) for files in ([expected_path], parts)]
    number, (expected, actual) = next((n, pair) for n, pair in enumerate(zip_longest(*rows), 1) if pair[0] != pair[1])
    return f"Row {number} is {actual}, expected {expected}."


kind, expected_path, out = sys.argv[1:]
compare_output = {"ndjson-bag": compare_ndjson_bag, "ordered-csv": compare_ordered_csv}[kind]
parts = sorted(Path(out).glob("part-*"))
mismatch = compare_output(Path(expected_path), parts) if parts else f"{out} has no part-* files."
if mismatch:
    sys.exit(f"The output differs from DuckDB's. {mismatch}")
