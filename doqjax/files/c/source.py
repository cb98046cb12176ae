"""C statements, from which those that no result depends on are dropped."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

WIDTH = 120
LARGE, POINTER = 64, 8
"""The bytes of an array whose memory is worth using again, and of the pointer that then takes its place."""


@dataclass
class Statement:
    text: str
    writes: str  # It is kept if this name is read.
    bytes: int = 0  # The memory that it declares.


@dataclass
class Block:
    """A function, a loop or a branch. It is kept if anything in it is."""

    head: str
    body: list["Statement | Block"] = field(default_factory=list)
    remark: str = ""


Nodes = list[Statement | Block]


def names_in(text: str) -> set[str]:
    return set(re.findall(r"\b[A-Za-z_]\w*", text))


def pruned(nodes: Nodes, results: set[str]) -> Nodes:
    """What is needed to compute the named results. A C compiler would warn of the rest."""
    reads: dict[str, set[str]] = {}

    def visit(nodes: Nodes, context: set[str]) -> None:
        for node in nodes:
            if isinstance(node, Block):
                visit(node.body, context | names_in(node.head))
            else:
                reads.setdefault(node.writes, set()).update(context, names_in(node.text))

    def kept(nodes: Nodes) -> Nodes:
        thinned = [replace(node, body=kept(node.body)) if isinstance(node, Block) else node for node in nodes]
        return [node for node in thinned if (node.body if isinstance(node, Block) else node.writes in needed)]

    visit(nodes, set())
    needed, found = set(results), results
    while found := set().union(*(reads.get(name, ()) for name in found)) - needed:
        needed |= found
    return kept(nodes)


def _mentioned(node: Statement | Block) -> set[str]:
    if isinstance(node, Statement):
        return names_in(node.text)
    return names_in(node.head).union(*map(_mentioned, node.body))


def sharing_memory(nodes: Nodes, spare: Sequence[Statement] = ()) -> Nodes:
    """Make a large array a pointer to an earlier one that is no longer read. Compilers do not, within one scope."""
    last = {name: at for at, node in enumerate(nodes) for name in _mentioned(node)}
    free, busy, shared = list(spare), dict[str, Statement](), Nodes()
    for at, node in enumerate(nodes):
        if isinstance(node, Block):
            node = replace(node, body=sharing_memory(node.body, free))
        elif node.bytes >= LARGE:
            kind = node.text[: node.text.index(node.writes)]
            fitting = [old for old in free if old.text.startswith(kind + old.writes) and old.bytes >= node.bytes]
            owner = busy[node.writes] = min(fitting, key=lambda old: old.bytes, default=node)
            if fitting:
                free.remove(owner)
                node = Statement(f"{kind}*{node.writes} = {owner.writes};", node.writes, POINTER)
        shared.append(node)
        free += [busy.pop(name) for name in list(busy) if last[name] == at]
    return shared


def declared_bytes(nodes: Nodes) -> int:
    return sum(declared_bytes(node.body) if isinstance(node, Block) else node.bytes for node in nodes)


def lines(nodes: Nodes, indent: str = "") -> Iterator[str]:
    for node in nodes:
        if isinstance(node, Statement):
            for line in node.text.splitlines():
                yield from _wrapped(line, indent)
        else:
            yield from _wrapped(f"/* {as_comment(node.remark)} */", indent) if node.remark else []
            is_one_step = len(node.body) == 1 and node.head.startswith("for")
            yield from _wrapped(node.head if is_one_step else f"{node.head} {{", indent)
            yield from lines(node.body, indent + "    ")
            yield from [] if is_one_step else [indent + "}"]


def _wrapped(line: str, indent: str) -> list[str]:
    return textwrap.TextWrapper(WIDTH, indent, indent + "    ", break_long_words=False, break_on_hyphens=False).wrap(
        line
    )


def as_comment(text: str) -> str:
    """A user's text in a form that cannot end a comment, open another, splice lines or make a trigraph."""
    return re.sub(r"[*\\?]|[^ -~]", lambda found: f"<U+{ord(found[0]):04X}>", text)


def enclosed(expression: str) -> str:
    """An expression that can be an operand."""
    outside, removed = expression, 1
    while removed:
        outside, removed = re.subn(r"\([^()\[\]]*\)|\[[^()\[\]]*\]", "", outside)
    is_simple = " " not in outside and not expression.startswith(("-", "!", "~"))
    return expression if is_simple else f"({expression})"
