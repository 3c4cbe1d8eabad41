//! Tidegate keys: authentication, and restrictions that no request header can bypass.

use std::path::PathBuf;

use http::Method;
use serde_json::json;
use tidegate_engine::keys::{KeyEntry, KeyFile, Role};
use tidegate_policy::{BudgetPeriod, Priority};

use crate::client::{CHAT, TestRequest, chat, chat_with, get, post};
use crate::harness::{KEY, Rig};
use crate::mock::{Mock, Script, pause};

const PROVIDERS: &str = "[providers.main]\nkind = 'openai'\napi_key_env = 'KEY'
[providers.claude]\nkind = 'anthropic'\n[providers.google]\nkind = 'gemini'\napi_key_env = 'KEY'
[providers.local]\nkind = 'openai-compatible'\nbase_url = 'http://local.test'\n";

pub struct Keys(tempfile::TempDir);

impl Keys {
    pub fn new() -> Keys {
        Keys(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("keys.toml")
    }

    pub fn create(&self, name: &str, shape: impl FnOnce(&mut KeyEntry)) -> String {
        let mut entry = KeyEntry { name: name.into(), ..KeyEntry::default() };
        shape(&mut entry);
        KeyFile::edit(&self.path(), |file| file.create(entry)).unwrap()
    }

    pub async fn before(&self, mock: &Mock, more: &str) -> Rig {
        mock.behind(&self.config(more)).await
    }

    pub fn config(&self, more: &str) -> String {
        format!("[server]\nkeys = {:?}\n{PROVIDERS}{more}", self.path())
    }
}

fn asking(model: &str) -> TestRequest {
    chat_with("hi", json!({"model": model}))
}

#[tokio::test(start_paused = true)]
async fn a_tidegate_key_is_accepted_wherever_an_sdk_puts_it_and_never_reaches_a_provider() {
    let (keys, mock) = (Keys::new(), Mock::playing([Script::ok()]));
    let key = keys.create("crawler", |_| ());
    let rig = keys.before(&mock, "").await;
    let gemini = "/v1beta/models/m:generateContent";
    for ask in [
        chat("hi").key(&key),
        asking("local/m").key(&key),
        asking("local/m").header("x-api-key", &key).header("openai-project", "another"),
        post(gemini, "{}").header("x-goog-api-key", &key),
        post(&format!("{gemini}?alt=json&key={key}"), "{}"),
        post("/v1/messages", "{}").header("x-tidegate-key", &key).header("host", "gateway.internal"),
        chat("hi").header("x-tidegate-key", &key).header("openai-project", "another"),
    ] {
        assert_eq!(ask.to(&rig).await.status, 200);
    }
    let seen = mock.seen();
    assert!(!format!("{seen:?}").contains(&key[3..]) && !format!("{seen:?}").contains("another"));
    assert_eq!(seen[0].headers["authorization"], format!("Bearer {KEY}"));
    assert_eq!(seen[5].headers["authorization"], "Bearer sk-callers-own");

    let keyless = post("/v1/messages", "{}").key(&key).to(&rig).await;
    assert!(keyless.status == 401 && keyless.body.contains("no key of its own"));
    let open = mock.behind("[providers.main]\nkind = 'openai'").await;
    assert_eq!((chat("hi").key(&key).to(&open).await.status, mock.seen().len()), (401, 7));
}

#[tokio::test(start_paused = true)]
async fn each_role_can_access_only_its_own_paths() {
    let (keys, mock) = (Keys::new(), Mock::playing([Script::ok()]));
    let roles = [Role::Agent, Role::Viewer, Role::Admin];
    let [agent, viewer, admin] = roles.map(|role| keys.create(&format!("{role:?}"), |entry| entry.role = role));
    let rig = keys.before(&mock, "").await;
    let tokens = [agent.as_str(), &viewer, &admin, "", "tg-' OR '1'='1\"", &admin[..admin.len() - 1], KEY];
    for (ask, expected) in [
        (chat("hi"), [200, 403, 403]),
        (post("/tidegate/v1/fit", r#"{"model":"m","calls":1}"#), [200, 403, 403]),
        (get("/metrics"), [403, 200, 200]),
        (get("/tidegate/v1/calls"), [403, 200, 200]),
        (get("/tidegate/v1/inbox").header("host", "localhost/healthz?"), [403, 200, 200]),
        (get("http://localhost/tidegate/v1/status").header("x-original-url", "/healthz"), [403, 200, 200]),
        (get("/tidegate/v1/guards/x").method(Method::DELETE), [403, 403, 200]),
        (post("/tidegate/v1/tasks/x'--/cancel", ""), [403, 403, 404]),
    ] {
        for (token, status) in tokens.iter().zip(expected.into_iter().chain([401; 4])) {
            let got = ask.clone().key(token).to(&rig).await;
            assert_eq!(got.status, status, "{got:?}");
        }
    }
    for path in
        ["/healthz/../tidegate/v1/status", "//tidegate/v1/status", "/tidegate/assets/../v1/status", "/v1/../metrics"]
    {
        assert_eq!(get(path).key(&agent).to(&rig).await.status, 404, "{path}");
    }
    for path in ["/", "/healthz", "/readyz", "/tidegate/v1/openapi.json"] {
        assert_eq!(get(path).to(&rig).await.status, 200, "{path}");
    }
    assert_eq!(mock.seen().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn without_tidegate_keys_the_admin_api_refuses_other_origins() {
    let rig = Mock::playing([Script::ok()]).behind("").await;
    let reset = || get("/tidegate/v1/guards/x").method(Method::DELETE);
    let from = |ask: TestRequest, origin, site| ask.header("origin", origin).header("sec-fetch-site", site);
    for (ask, status) in [
        (from(reset(), "http://localhost:8787", "same-origin"), 200),
        (from(chat("hi"), "http://localhost:8787", "same-origin"), 403),
        (from(reset(), "http://localhost:3000", "same-site"), 403),
        (reset().header("origin", "null"), 403),
        (get("/tidegate/v1/calls").header("sec-fetch-site", "cross-site"), 403),
        (from(reset(), "http://rebound.test:8787", "same-origin").header("host", "rebound.test:8787"), 403),
    ] {
        assert_eq!(ask.to(&rig).await.status, status);
    }
    assert!(get("/").to(&rig).await.header("content-security-policy").contains("frame-ancestors 'none'"));
}

#[tokio::test(start_paused = true)]
async fn a_request_cannot_name_its_own_upstream() {
    let mock = Mock::playing([Script::ok()]);
    let rig = mock.behind("[providers.main]\nkind = 'openai'\napi_key_env = 'KEY'").await;
    let body = json!({"model": "m", "base_url": "http://other.test", "api_base": "http://other.test"}).to_string();
    for ask in [
        post(&format!("http://other.test{CHAT}"), body.clone()),
        post(CHAT, body).header("x-tidegate-upstream", "http://other.test").header("x-forwarded-host", "other.test"),
        asking("http://other.test/m"),
        get("/v1/models/@other.test"),
    ] {
        assert_eq!(ask.to(&rig).await.status, 200);
    }
    assert!(mock.seen().iter().all(|seen| seen.host == "api.openai.com" && seen.headers["host"] == "api.openai.com"));
}

#[tokio::test(start_paused = true)]
async fn a_tidegate_key_is_restricted_to_its_routes_its_profile_and_governed_paths() {
    let keys = Keys::new();
    let key = keys.create("intern", |entry| {
        (entry.routes, entry.except) = (vec!["cheap*".into(), "smart".into()], vec!["main/dear".into()]);
        entry.max_profile = Some(Priority::Batch);
    });
    let uploader = keys.create("uploader", |entry| entry.passthrough = true);
    let admin = keys.create("admin", |entry| entry.role = Role::Admin);
    let mock = Mock::playing([Script::ok()]);
    let rig = keys.before(&mock, "[routes.smart]\ntargets = ['main/dear', 'local/m']").await;
    for (ask, status) in [
        (asking("dear"), 403),
        (post(CHAT, "{}"), 403),
        (post(CHAT, r#"{"model":"cheap","mod\u0065l":"dear"}"#), 400),
        (post(CHAT, r#"{"model":"dear","model":"cheap"}"#), 400),
        (post("/v1beta/models/dear:generateContent", r#"{"model":"cheap"}"#), 403),
        (post("/v1beta/models/dear:countTokens", "{}"), 403),
        (asking("cheap").profile("standard"), 403),
        (asking("cheap").task("t").header("x-tidegate-reserve", "tokens=100000"), 403),
        (chat_with("hi", json!({"model": "cheap", "models": ["dear"]})), 403),
        (post("/v1beta/models/cheap%2Dnot:generateContent", "{}"), 403),
        (post("/v1/batches", "{}"), 403),
        (post("/v1//chat/completions", r#"{"model":"dear"}"#), 403),
        (get("/v1/files"), 403),
        (get("/v1/models").header("upgrade", "websocket"), 403),
    ] {
        let got = ask.key(&key).to(&rig).await;
        assert_eq!((got.status, mock.seen().len()), (status, 0), "{got:?}");
    }
    assert_eq!(get("/v1/models").key(&key).to(&rig).await.status, 200);
    assert_eq!(post("/v1/batches", "{}").key(&uploader).to(&rig).await.status, 200);
    let routed = asking("smart").key(&key).to(&rig).await;
    assert_eq!(
        (routed.header("x-tidegate-served-by"), routed.header("x-tidegate-tried")),
        ("local/m", "main/dear=auth")
    );
    assert_eq!(get("/tidegate/v1/calls").key(&admin).to(&rig).await.json()["calls"][0]["profile"], "batch");
}

/// Calls under a new agent and task name each time. Returns how many calls preceded the first 429, and its error class.
async fn under_new_names(rig: &Rig, ask: TestRequest) -> (usize, String) {
    for call in 0..100 {
        let name = format!("name-{call}");
        let got = ask.clone().agent(&name).task(&name).header("x-claude-code-session-id", &name).to(rig).await;
        if got.status == 429 {
            return (call, got.header("x-tidegate-error").into());
        }
    }
    (100, String::new())
}

#[tokio::test(start_paused = true)]
async fn changing_agent_and_task_names_bypasses_no_budget_or_guard() {
    let keys = Keys::new();
    let own = keys.create("own", |entry| (entry.tokens, entry.period) = (Some(5000), Some(BudgetPeriod::Day)));
    let [capped, looping, failing] = ["capped", "looping", "failing"].map(|name| keys.create(name, |_| ()));
    let fleet = keys.create("fleet", |entry| entry.shared = true);
    let admin = keys.create("admin", |entry| entry.role = Role::Admin);
    let mock =
        Mock::new(|_, seen| if seen.body.contains("bad") { Script::error(400, "") } else { Script::using(500, 500) });
    let rig =
        keys.before(&mock, "[[budgets]]\nscope = 'agent'\nnames = ['capped']\nperiod = 'day'\ntokens = 3000").await;
    assert_eq!(under_new_names(&rig, chat("hi").key(&own)).await, (5, "budget".into()));
    assert_eq!(under_new_names(&rig, chat("hi").key(&capped)).await, (3, "budget".into()));
    assert!(matches!(under_new_names(&rig, chat("hi").key(&looping)).await, (20..=23, why) if why == "guard"));
    assert_eq!(under_new_names(&rig, chat("bad").key(&failing)).await, (20, "guard".into()));
    assert_eq!(under_new_names(&rig, chat("hi").key(&fleet)).await.0, 100);

    let budgets = get("/tidegate/v1/budgets").key(&admin).to(&rig).await.json();
    assert!(
        budgets["budgets"]
            .as_array()
            .unwrap()
            .iter()
            .any(|one| one["name"] == "own" && one["limit"]["tokens"] == 5000.0)
    );
    assert_eq!(
        get("/tidegate/v1/guards/looping").method(Method::DELETE).key(&admin).to(&rig).await.json()["reset"],
        true
    );
    assert_eq!(chat("hi").key(&looping).to(&rig).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn key_file_changes_apply_and_a_broken_or_missing_file_keeps_the_last_keys() {
    let (keys, mock) = (Keys::new(), Mock::playing([Script::ok()]));
    let toml = format!("[server]\ndata_dir = {:?}\n", keys.0.path());
    let rig = crate::site::Site::new(mock.dial()).replica(&toml).await;
    let statuses = async |tokens: [&str; 2]| {
        pause(1.1).await;
        [chat("one").key(tokens[0]).to(&rig).await.status, chat("other").key(tokens[1]).to(&rig).await.status]
    };
    assert_eq!(statuses(["any", "one"]).await, [200, 200]);
    let first = keys.create("first", |_| ());
    assert_eq!(statuses([&first, "any"]).await, [200, 401]);
    let second = keys.create("second", |_| ());
    KeyFile::edit(&keys.path(), |file| Ok(file.keys.remove(0))).unwrap();
    assert_eq!(statuses([&first, &second]).await, [401, 200]);
    std::fs::write(keys.path(), "[[keys").unwrap();
    assert_eq!(statuses(["any", &second]).await, [401, 200]);
    std::fs::remove_file(keys.path()).unwrap();
    assert!(rig.gateway.reload(crate::harness::settings(&toml)).is_err());
    assert_eq!(statuses(["any", &second]).await, [401, 200]);
}

#[tokio::test(start_paused = true)]
async fn tidegate_keys_share_no_task_budget_idempotency_key_or_cache_entry() {
    let keys = Keys::new();
    let [one, other] = ["one", "other"].map(|name| keys.create(name, |entry| entry.shared = true));
    let answer = json!({"choices": [{"message": {"content": "Oslo."}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 500, "completion_tokens": 500}});
    let mock =
        Mock::playing([vec![Script::status(200, &answer.to_string()); 5], vec![Script::error(503, "")]].concat());
    let more = "[routes.smart]\ntargets = ['main/m']\ncache = 'exact'\n[[budgets]]\nscope = 'task'\nperiod = 'day'\ntokens = 1000";
    let rig = keys.before(&mock, more).await;
    let job = |key| chat("hi").task("job").key(key);
    let statuses =
        [job(&one).to(&rig).await.status, job(&one).to(&rig).await.status, job(&other).to(&rig).await.status];
    assert_eq!(statuses, [200, 429, 200]);
    for key in [&one, &other] {
        assert_eq!(chat("hi").header("idempotency-key", "k").key(key).to(&rig).await.header("x-tidegate-replayed"), "");
    }
    asking("smart").key(&one).to(&rig).await;
    pause(1.0).await;
    assert_eq!(asking("smart").key(&one).to(&rig).await.header("x-tidegate-served-by"), "cache");
    assert_eq!(asking("smart").profile("interactive").key(&other).to(&rig).await.status, 503);
}

#[tokio::test(start_paused = true)]
async fn disconnecting_before_usage_arrives_bypasses_no_budget_or_guard() {
    let keys = Keys::new();
    let capped = keys.create("capped", |entry| (entry.tokens, entry.period) = (Some(9000), Some(BudgetPeriod::Day)));
    let (looping, admin) = (keys.create("looping", |_| ()), keys.create("admin", |entry| entry.role = Role::Admin));
    let long = format!("data: {}\n\n", json!({"choices": [{"delta": {"content": "word".repeat(4000)}}]}));
    let mock = Mock::playing([Script::stream().send(long).wait(100.0)]);
    let rig = keys.before(&mock, "").await;
    for (key, expected) in [(&capped, 3..=3), (&looping, 20..=23)] {
        let before = mock.seen().len();
        for _ in 0..40 {
            let call = chat_with("hi", json!({"stream": true})).key(key).spawn(&rig);
            pause(0.5).await;
            call.abort();
            pause(0.1).await;
        }
        assert!(expected.contains(&(mock.seen().len() - before)), "{}", mock.seen().len() - before);
    }
    let listing = get("/tidegate/v1/calls?limit=2000").key(&admin).to(&rig).await.json();
    let first = listing["calls"].as_array().unwrap().last().unwrap();
    assert_eq!(
        [&first["state"], &first["estimated"], &first["output_tokens"]],
        [&json!("abandoned"), &json!(true), &json!(4100)]
    );
}
