"""Guessing the next tokens, so that one step can confirm several.

Every position is sampled as it would be without guesses, with the same noise, and a guess only
saves a step where it equals the sample. So the text does not depend on the guesses at all.
"""
