"""Compiles Llama-3.1-70B's smallest and largest step for a target, such as h100-4."""

import sys
import time

from jaxinfer.platform.targets import Target, stay_offline

if __name__ == "__main__":
    stay_offline()
    import published
    from jaxinfer.config.options import EngineOptions
    from jaxinfer.executor.forecast import replica_on

    spec = published.spec_of(published.LLAMA_70B)
    with replica_on(Target.parse(sys.argv[1]), EngineOptions(), spec) as (config, builder, budget):
        (programs,) = builder.programs(builder.first_plan(budget))
        for tokens in config.scheduler.token_buckets[0], config.scheduler.max_step_tokens:
            start = time.process_time()
            programs.forward(tokens)
            print(f"{tokens} tokens: {time.process_time() - start:.0f} CPU seconds")
