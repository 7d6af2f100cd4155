"""Checks that a started LLM gives one request the same bits, however that request is served."""

import cases
import tiny
from jaxinfer import SamplingParams

SAMPLED = {"temperature": 0.9, "top_p": 0.9, "seed": 3, "ignore_eos": True}


def reply(llm, prompt, max_tokens, beside=(), **settings):
    """The result for `prompt`, which comes after other prompts of the lengths in `beside`."""
    params = SamplingParams(**SAMPLED | settings, max_tokens=max_tokens, logprobs=0)
    return llm.generate([*(tiny.prompt(length, length) for length in beside), prompt], params)[-1]


def bits(result):
    return result.outputs[0].token_ids, cases.logprobs_of(result)


def rescored(llm, result):
    """As `bits` of a result with prompt logprobs, from giving its reply as part of the prompt."""
    tokens = result.outputs[0].token_ids
    whole = result.prompt_token_ids + tokens
    (scored,) = llm.generate([whole], SamplingParams(max_tokens=0, prompt_logprobs=0))
    tables = zip(scored.prompt_logprobs[1:], whole[1:], strict=True)
    return tokens, [table[token].logprob for table, token in tables]
