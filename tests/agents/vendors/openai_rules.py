"""What OpenAI rejects on both Chat and Responses. Model facts are from the model catalog of @ai-sdk/openai."""

from vendors.shapes import is_json_schema, mismatches, objects
from vendors.vendor import Rejection, require

# The first effort of each model is its default.
EFFORTS = {
    "gpt-6.3-astra": ["medium", "low", "high", "xhigh", "max"],
    "gpt-6.2-sol": ["medium", "low", "high", "xhigh", "max"],
    "gpt-5.5": ["medium", "none", "low", "high", "xhigh"],
    "gpt-5.2": ["none", "low", "medium", "high", "xhigh"],
}
WORDING = {
    "unknown": ("Unknown parameter: '{}'.", "unknown_parameter"),
    "missing": ("Missing required parameter: '{}'.", "missing_required_parameter"),
    "invalid": ("Invalid value for '{}'.", "invalid_value"),
}


def check_shape(body, shape, optional=frozenset()):
    for kind, path in mismatches(body, shape, optional):
        param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]
        message, code = WORDING[kind]
        raise Rejection(message.format(param), code=code, param=param)
    known = body.get("model") in EFFORTS
    require(known, f"The model `{body.get('model')}` does not exist.", status=404, code="model_not_found")


def unsupported(param):
    message = f"Unsupported parameter: '{param}' is not supported with this model."
    return Rejection(message, code="unsupported_parameter", param=param)


def check_length(text, param, maximum=64):
    message = f"Invalid '{param}': string too long. Expected a string with maximum length {maximum}."
    require(len(text or "") <= maximum, message, code="string_above_max_length", param=param)


def check_settings(body, effort):
    """Returns the effort in force."""
    efforts = EFFORTS[body["model"]]
    effort = effort or efforts[0]
    require(effort in efforts, f"Unsupported value: '{effort}' is not supported with this model.")
    for name, default in {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}.items():
        if effort != "none" and body.get(name) not in (None, default):
            raise unsupported(name)
    for name in ("prompt_cache_key", "safety_identifier"):
        check_length(body.get(name), name)
    return effort


def check_schema(name, schema, strict):
    require(is_json_schema(schema), f"Invalid schema for '{name}'.", code="invalid_json_schema")
    # OpenAI's guide to structured outputs.
    for each in (each for each in objects(schema) if strict and each.get("type") == "object"):
        closed = each.get("additionalProperties") is False
        require(closed, f"Invalid schema for '{name}': 'additionalProperties' is required to be supplied and false.")
        complete = set(each.get("required", [])) == each.get("properties", {}).keys()
        require(complete, f"Invalid schema for '{name}': 'required' must include every key in properties.")
