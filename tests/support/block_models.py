"""Published shapes with their matrices in block formats."""

import msgspec

import published
from block_formats import FORMATS

# By a part of the path. As in a Q4_K_M file, a few matrices have more bits than the others.
MIX = {"attention/value": "Q6_K", "down": "Q6_K", "head/": "Q6_K", "": "Q4_K"}


def spec_in_blocks(config, mix=MIX):
    return in_blocks(published.spec_of(config), mix)


def in_blocks(spec, mix=MIX):
    stored = spec.parameters()
    blocks = {
        path: FORMATS[next(mix[key] for key in mix if key in path)]
        for path in spec.quantizable_paths()
        if stored[path].outputs_first[-1].size % 32 == 0
    }
    return msgspec.structs.replace(spec, blocks=blocks)
