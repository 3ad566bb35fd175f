"""Reading a node's source for its loops."""

import ast
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from counterfoil.graph.replay.call_sites import loops_in

LOOPS = 300


def written(file):
    file.write_text("for item in items:\n    send([[item]])\n" * LOOPS)
    return str(file)


@contextmanager
def at_each_collection(callback):
    gc.callbacks.append(callback)
    try:
        yield
    finally:
        gc.callbacks.remove(callback)


def test_threads_read_sources_at_the_same_time(tmp_path):
    files = [written(tmp_path / f"{number}.py") for number in range(8)]

    def read(file, depth):  # The parser is upset only by a thread at another depth.
        return read(file, depth - 1) if depth else loops_in(file)

    with at_each_collection(lambda *_: time.sleep(0.001)), ThreadPoolExecutor(8) as pool:
        assert [len(it) for it in pool.map(read, files, range(8))] == [LOOPS] * 8


def test_other_code_may_parse_meanwhile(tmp_path):
    file, left = written(tmp_path / "node.py"), [1]

    def parse_once(*_):
        with suppress(IndexError):
            left.pop()
            ast.parse("1")

    gc.collect()
    with at_each_collection(parse_once):
        assert len(loops_in(file)) == LOOPS
