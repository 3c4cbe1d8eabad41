//! Provider error codes and types, grouped by meaning. Matching ignores case and punctuation, so `InvalidApiKey` equals
//! `invalid_api_key`.

pub(super) const NO_CREDIT: &[&str] = &[
    "insufficient_quota",
    "insufficient_user_quota",
    "insufficient_balance",
    "insufficient_credits",
    "insufficient_funds",
    "credit_balance_exhausted",
    "exceeded_current_quota_error",
    "arrearage",
    "account_overdue_error",
    "payment_required",
    "billing_error",
    "billing_not_active",
    "billing_hard_limit_reached",
    "usage_limit_reached",
    "usage_limit_exceeded",
    "organization_usage_limit_exceeded",
    "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "api_key_spend_limit_exceeded",
    "enforced_spend_limit_reached",
    "contract_spend_limit_reached",
    "linked_organization_spend_limit_reached",
    "linked_organization_billing_unavailable",
];

pub(super) const TOO_LARGE: &[&str] = &["request_too_large", "request_body_too_large_after_decoding"];

pub(super) const CONTEXT_LENGTH: &[&str] = &[
    "context_length_exceeded",
    "context_window_exceeded",
    "model_context_window_exceeded",
    "model_max_prompt_tokens_exceeded",
    "exceed_context_size_error",
];

pub(super) const FILTERED: &[&str] = &[
    "content_filter",
    "content_policy_violation",
    "image_content_policy_violation",
    "cyber_policy",
    "bio_policy",
    "misalignment_policy_violation",
    "moderation_blocked",
    "data_inspection_failed",
];

pub(super) const OVERLOADED: &[&str] = &[
    "overloaded",
    "overloaded_error",
    "engine_overloaded_error",
    "server_overloaded",
    "server_is_overloaded",
    "provider_overloaded",
];

/// These mean a lack of capacity in a 429 or a stream, and can mean something else under another status.
pub(super) const NO_CAPACITY: &[&str] = &[
    "flex_unavailable",
    "no_capacity",
    "3505",
    "queue_exceeded",
    "model_capacity_exhausted",
    "unavailable",
    "service_unavailable",
    "service_unavailable_error",
    "service_unavailable_exception",
    "model_not_ready_exception",
];

pub(super) const THROTTLED: &[&str] = &[
    "rate_limit_exceeded",
    "rate_limit_error",
    "rate_limit_reached",
    "rate_limit_reached_error",
    "ramp_limit_exceeded",
    "slow_down",
    "too_many_requests",
    "throttling",
    "throttling_exception",
    "throttling_rate_quota",
    "service_quota_exceeded_exception",
    "limit_requests",
];

pub(super) const AUTH: &[&str] = &[
    "invalid_api_key",
    "api_key_invalid",
    "api_key_expired",
    "authentication_error",
    "invalid_authentication_error",
    "unauthenticated",
    "permission_error",
    "permission_denied",
    "expired_token_exception",
    "organization_on_hold",
    "claude_code_key_creator_not_member",
    "cmek_key_disabled",
    "cmek_key_network_blocked",
    "cmek_not_approved",
];

pub(super) const NOT_FOUND: &[&str] = &[
    "model_not_found",
    "invalid_model",
    "unknown_model",
    "deployment_not_found",
    "resource_not_found",
    "not_found_error",
    "not_found",
];

/// These blame the request itself, even when the status is 403 or 500.
pub(super) const INVALID_INPUT: &[&str] = &[
    "invalid_prompt",
    "data_residency_mismatch",
    "invalid_image",
    "invalid_image_format",
    "invalid_image_mode",
    "invalid_image_url",
    "invalid_base64_image",
    "image_too_large",
    "image_too_small",
    "image_parse_error",
    "image_file_too_large",
    "image_file_not_found",
    "empty_image_file",
    "unsupported_image_media_type",
    "failed_to_download_image",
    "audio_input_unavailable",
    "invalid_encrypted_content",
    "organization_media_urls_disabled",
    "linked_billing_required",
    "template_error",
];

/// Some vendors put one of these on every error, so Tidegate trusts them only in an error that has no HTTP status.
pub(super) const INVALID_REQUEST: &[&str] = &[
    "invalid_request",
    "invalid_request_error",
    "invalid_argument",
    "invalid_parameter",
    "invalid_parameter_error",
    "invalid_value",
    "invalid_type",
    "unknown_parameter",
    "unsupported_parameter",
    "unsupported_value",
    "missing_required_parameter",
    "failed_precondition",
    "bad_request",
    "bad_request_error",
    "validation",
    "validation_error",
    "validation_exception",
];

pub(super) const SERVER_ERROR: &[&str] = &["server_error", "internal_error", "internal_server_error"];
