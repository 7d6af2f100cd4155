"""Speculative decoding: draft tokens let one step confirm several tokens.

Every position is sampled with the noise that it would get without speculation, and a draft token
is accepted only if it equals the sample. So the output does not depend on the drafts.
"""
