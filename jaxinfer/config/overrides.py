"""The options that stand in for what a model's files say."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxinfer.config.json_option import JsonOption, json_object
from jaxinfer.config.sampling_params import SamplingParams
from jaxinfer.errors import RequestError, StartupError
from jaxinfer_convert import generation

_YARN = '{"rope_type": "yarn", "factor": 4.0}'
# What a request's own fields give to a chat template.
RESERVED_VARIABLES = "messages", "add_generation_prompt", "continue_final_message", "tools"


def config_overrides(
    given: JsonOption, rope_scaling: JsonOption, rope_theta: float | None
) -> dict[str, Any]:
    overrides = json_object("--hf-overrides", given, f'{{"rope_parameters": {_YARN}}}')
    if scaling := json_object("--rope-scaling", rope_scaling, _YARN):
        if overrides.keys() & {"rope_scaling", "rope_parameters"}:
            raise StartupError("--rope-scaling and --hf-overrides both set the rope. Use one.")
        overrides["rope_scaling"] = scaling
    if rope_theta is not None and overrides.setdefault("rope_theta", rope_theta) != rope_theta:
        raise StartupError("--rope-theta and --hf-overrides both set rope_theta. Use one.")
    return overrides


def generation_overrides(given: JsonOption) -> dict[str, Any]:
    flag = "--override-generation-config"
    overrides = json_object(flag, given, '{"temperature": 0.5}')
    try:
        SamplingParams(**generation.defaults_of(overrides, None))
    except RequestError as error:
        raise StartupError(f"{flag} is not valid: {error}") from None
    if overrides.get("max_new_tokens") == 0:
        raise StartupError(f"{flag} needs 1 or more as max_new_tokens.")
    return overrides


def generation_folder(given: str | Path) -> Path | None:
    if given in ("auto", "vllm"):
        return None
    with suppress(OSError, RuntimeError):  # a name that is too long, or an unknown ~user
        if ((folder := Path(given).expanduser()) / generation.FILE).is_file():
            return folder
    raise StartupError(
        f"--generation-config {str(given)!r:.200} is no folder with a generation_config.json. "
        "Use such a folder, auto or vllm."
    )


def template_variables(given: JsonOption) -> dict[str, Any]:
    flag = "--default-chat-template-kwargs"
    variables = json_object(flag, given, '{"enable_thinking": false}')
    if clash := [name for name in RESERVED_VARIABLES if name in variables]:
        raise StartupError(f"{flag} cannot set {clash[0]}, which each request gives. Leave it out.")
    return variables
