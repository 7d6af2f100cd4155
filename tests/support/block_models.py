"""Published shapes with their matrices in block formats."""

import msgspec

import published
from block_formats import FORMATS

# By a part of the path. As in a Q4_K_M file, a few matrices have more bits than the others.
MIX = {"attention/value": "Q6_K", "down": "Q6_K", "head/": "Q6_K", "": "Q4_K"}


def spec_in_blocks(config, mix=MIX):
    spec = published.spec_of(config)
    names = {
        path: next(mix[key] for key in mix if key in path) for path in spec.quantizable_paths()
    }
    return msgspec.structs.replace(spec, blocks={path: FORMATS[names[path]] for path in names})
