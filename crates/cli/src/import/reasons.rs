//! Why a LiteLLM setting has no counterpart, and what to use in its place.

pub const NO_MODELS: &str = "the file lists no models. Models that were added in LiteLLM's admin UI are in its \
                             database; put them under `model_list` first";

/// Each reason follows the settings that it explains. A `*` stands for any text at the start or end of a name.
const REASONS: &[(&str, &str)] = &[
    ("model_info.max_tokens max_input_tokens max_output_tokens", "Tidegate takes a model's sizes only with its price"),
    (
        "temperature top_p top_k min_p max_tokens max_completion_tokens seed stop n stream \
         stream_options *_penalty reasoning* thinking* think response_format extra_body num_ctx num_predict \
         keep_alive dimensions encoding_format safety_settings service_tier tools tool_choice user \
         parallel_tool_calls chat_template_kwargs default_litellm_params cache_control_injection_points",
        "Tidegate adds no parameters to a request, so the client has to send them",
    ),
    (
        "drop_params additional_drop_params allowed_openai_params modify_params",
        "Tidegate drops unsupported parameters only when it translates a call for another API",
    ),
    ("api_version", "calls go to Azure's v1 API, or use the `api-version` that the client sends"),
    (
        "database* store_model_in_db store_prompts_in_spend_logs *_spend_logs *_error_logs *_db_unavailable \
         proxy_batch_write_at",
        "Tidegate has its own store; the keys, teams, spending and models in LiteLLM's database are not imported",
    ),
    (
        "*callback *callbacks callback_settings langfuse* otel*",
        "Tidegate runs no callbacks; it has Prometheus metrics, OpenTelemetry traces and a usage ledger",
    ),
    ("guardrail* prompt_injection_params policies policy_attachments", "Tidegate does not filter or mask content"),
    ("content_policy_fallbacks", "a call that a content filter refuses is not sent to another model"),
    ("cache cache_params caching* cache_responses", "a route's `cache` answers only when every target is down"),
    (
        "routing_strategy* enable_pre_call_checks optional_pre_call_checks",
        "Tidegate picks among equal targets by their cached prompts and the quota that they have left",
    ),
    (
        "num_retries max_retries *retry_policy allowed_fails_policy",
        "retries are set for a profile, not for a model or a class of error",
    ),
    ("cooldown_time allowed_fails", "one `[breaker]` table applies to all models"),
    (
        "*_budget *budget_duration provider_budget_config default_team* default_internal_user* *key_generate_params",
        "Tidegate's budgets are for the fleet, a team, a key, an agent or a task; see `[[budgets]]`",
    ),
    ("*health_check*", "Tidegate learns a model's health from real calls"),
    ("set_verbose json_logs *debug log_level *_logging", "Tidegate has its own log, which holds no prompts"),
    ("access_groups tags enable_tag_filtering", "limit a key to some models with `tidegate keys create --route`"),
    ("ssl_verify ssl_cert*", "certificates are always verified; name your own roots in SSL_CERT_FILE"),
    ("*_cost_per_* *_token_cost*", "only prices for input, output and cached tokens can be set"),
];

/// `prefix` is the path of the setting's section, such as `model_info.`.
pub fn for_setting(prefix: &str, key: &str) -> &'static str {
    let matches = |pattern: &str| match (pattern.starts_with('*'), pattern.ends_with('*'), pattern.trim_matches('*')) {
        (true, true, part) => key.contains(part),
        (true, false, end) => key.ends_with(end),
        (false, true, start) => key.starts_with(start),
        (false, false, name) => key == name || name.strip_prefix(prefix) == Some(key),
    };
    let known = REASONS.iter().find(|(settings, _)| settings.split_whitespace().any(matches));
    known.map_or("Tidegate has no setting for this", |(_, reason)| reason)
}
