"""What a compiled program computes."""

import math
import re


def operations(program, *names, dtype=""):
    """The element count of each result of these HLO operations, outside the fusions."""
    text = re.sub(r"(?ms)^%?(fused|wrapped)\S* .*?^}", "", program.as_text())
    found = re.findall(rf"= (.*?) (?:{'|'.join(names)})(?:-start)?\(", text)
    return [
        max(
            math.prod(map(int, re.findall(r"\d+", dims)))
            for dims in re.findall(r"\[(.*?)\]", shapes)
        )
        for shapes in found
        if dtype in shapes and "S(1)" not in shapes  # a prefetch into a TPU's on-chip memory
    ]


def on_device(leaf):
    return math.prod(leaf.sharding.shard_shape(leaf.shape))
