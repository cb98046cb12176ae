"""Compiles exported C as a user would, and calls it."""

import ctypes
import re
import shutil
import subprocess
import uuid

import jax
import numpy as np
import pytest

import doqjax as doq

FLAGS = ["-std=c99", "-Wall", "-Werror", "-pedantic"]
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


def compiled(source):
    target = source.with_name(f"{uuid.uuid4().hex}.so")  # A process loads each path only once.
    done = subprocess.run(["cc", *FLAGS, "-O1", "-shared", "-fPIC", source, "-o", target, "-lm"], capture_output=True)
    assert not done.returncode, done.stderr.decode()
    return ctypes.CDLL(str(target))


def called(function, rows, length, dtype):
    results = np.full((len(rows), length), 77, dtype)
    for row, result in zip(np.ascontiguousarray(rows), results, strict=True):
        function(ctypes.c_void_p(row.ctypes.data), ctypes.c_void_p(result.ctypes.data))
    return results


def packed(tree, dtype=np.float32):
    """A row of real numbers for each state or decision, as the manual describes it."""
    leaves = [np.asarray(leaf).reshape(len(leaf), -1) for leaf in jax.tree.leaves(tree)]
    pairs = [np.stack([x.real, x.imag], -1).reshape(len(x), -1) if np.iscomplexobj(x) else x for x in leaves]
    return np.hstack(pairs).astype(dtype)


class InC:
    def __init__(self, quantizer, folder, **options):
        doq.export(quantizer, folder / "book.c", **options)
        self.source, self.header = (folder / "book.c").read_text(), (folder / "book.h").read_text()
        self.lengths = {name: int(number) for name, number in re.findall(r"#define BOOK_(\w+) (\d+)", self.header)}
        self.library = compiled(folder / "book.c")
        self.real = np.float64 if "const double *state" in self.header else np.float32

    def encode(self, states):
        rows = packed(states, self.real)
        assert rows.shape[1] == self.lengths["STATE_LENGTH"]
        return called(self.library.book_encode, rows, self.lengths["PARTS"], np.int32)

    def decode(self, indices):
        return called(self.library.book_decode, packed(indices, np.int32), self.lengths["DECISION_LENGTH"], self.real)
