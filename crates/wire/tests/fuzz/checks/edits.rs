//! Editing a request for another target of its own API, and repairing it after an error.

use super::*;

/// Far more than a request in the corpus has fields.
const MAX_REPAIRS: usize = 500;

/// The header `error` stands for the body of the target's error.
pub fn check(headers: &HeaderMap, body: &[u8]) {
    check_betas(headers);
    for api in [Api::Responses, Api::Interactions] {
        check_kept_history(api, body);
    }
    for api in [Api::Chat, Api::Responses, Api::Messages] {
        if scan(api, body).is_ok() {
            check_adapt(api, body);
            headers.get("error").into_iter().for_each(|error| check_repairs(api, headers, body, error.as_bytes()));
        }
    }
}

fn check_betas(headers: &HeaderMap) {
    let (mut adapted, mut dropped) = (headers.clone(), Vec::new());
    let rejected: Vec<_> = betas(headers).take(1).map(str::to_owned).collect();
    adapt_betas(&mut adapted, true, &rejected, &mut dropped);
    assert_eq!(betas(&adapted).count() + dropped.len(), betas(headers).count());
    assert!(!betas(&adapted).any(|beta| rejected[0] == beta));
}

fn check_adapt(api: Api, body: &[u8]) {
    let (rules, mut dropped) = (TargetRules::of("mistral", "m"), Vec::new());
    assert!(needs_translation(api, body, rules).is_none_or(Api::can_be_target));
    let Some(adapted) = checked_ok(adapt(api, body, rules, Some(9), &mut dropped)).flatten() else { return };
    assert_not_quoted(&dropped);
    assert_scans(api, &adapted);
    assert_eq!(scan(api, &adapted).unwrap().model, scan(api, body).unwrap().model);
    assert_eq!(adapt(api, &adapted, rules, Some(9), &mut dropped).unwrap(), None, "{adapted:?}");
}

/// However often a target repeats an error, the repairs come to an end and keep the conversation.
fn check_repairs(api: Api, headers: &HeaderMap, body: &[u8], error: &[u8]) {
    let (mut repairs, mut request, mut headers) = (Repairs::default(), body.to_vec(), headers.clone());
    let before = scan(api, body).unwrap();
    for _ in 0..MAX_REPAIRS {
        let rejection = Rejection {
            api,
            request: &request,
            headers: &headers,
            error,
            is_not_found: false,
            rules: TargetRules::default().with(&repairs.rules),
            was_translated: false,
            is_as_intended: false,
        };
        let Some(next) = repairs.after(&rejection) else { return };
        let mut dropped = Vec::new();
        let Some(repaired) = checked_ok(next.omit_options(body, &mut dropped)) else { return };
        assert_not_quoted(&dropped);
        adapt_betas(&mut headers, false, &next.omitted_betas, &mut dropped);
        let after = scan(api, &repaired).unwrap();
        assert_eq!((&after.model, after.demand.streamed), (&before.model, before.demand.streamed));
        assert_eq!(after.messages.len(), before.messages.len(), "{next:?}");
        // These are carried out by `adapt` and `translate`.
        if next.rules != repairs.rules || next.translates_to.is_some() {
            return;
        }
        (repairs, request) = (next, repaired.into());
    }
    panic!("the repairs do not end: {repairs:?}");
}

/// Reads `json` as a request and as its reply. What is kept of them must fit into a later request.
fn check_kept_history(api: Api, json: &[u8]) {
    let missing = stored_messages::missing_ids(json, usize::MAX);
    let mut texts = stored_messages::in_reply(json);
    texts.extend(missing.into_iter().map(|id| (id, "Hi".into())));
    if let Some(inlined) = checked_ok(stored_messages::inline(json, &texts)) {
        assert_json(&inlined);
        assert_eq!(stored_messages::missing_ids(&inlined, usize::MAX), [""; 0]);
    }
    let later = br#"{"previous_response_id":"resp_tg1","input":"Go on"}"#;
    for history in checked_ok(translated_answers::history_after(api, json, json)).unwrap_or_default().values() {
        let request = translated_answers::with_history(api, later, history).unwrap();
        assert_scans(api, &request);
        assert!(scan(api, &request).ok().is_none_or(|scan| translated_answers::continued_by(&scan).is_none()));
    }
}
