//! Parsing of valid, untidy and invalid configuration files.

use tidegate_engine::config::{ConfigError, Settings, environment};

const PROVIDER: &str = "[providers.main]\nkind = \"openai\"\n";
const LIMITS: &str = "[providers.main]\nkind = \"openai\"\n[[providers.main.limits]]\n";

fn read(text: &str) -> Result<Settings, ConfigError> {
    Settings::from_toml(text, "".as_ref(), |name| (name == "KEY").then(|| "sk-the-secret\n".to_owned()))
}

#[test]
fn formatting_variants_give_the_same_settings() {
    let clean = format!(
        "[timeouts]\nsilence = 90\n[server]\nmax_body = 1048576\n{PROVIDER}base_url = \"http://h/v1\"\napi_key_env = \"KEY\"\n"
    );
    let expected = read(&clean).unwrap().to_string();
    assert!(expected.contains("from $KEY") && !expected.contains("secret"));
    for variant in [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        clean.replace("90", "\"1m30s\""),
        clean.replace("90", "\"90\""),
        clean.replace("90", "90.0"),
        clean.replace("1048576", "\"1 MiB\""),
        clean.replace("/v1", "/v1/ "),
    ] {
        assert_eq!(read(&variant).unwrap().to_string(), expected, "{variant}");
    }
}

#[test]
fn errors_give_their_line_and_never_echo_a_key() {
    for (text, line, cause) in [
        (format!("{LIMITS}rmp = 5"), 4, "unknown field `rmp`"),
        (format!("{LIMITS}rpm = 0"), 4, "above zero"),
        (format!("{LIMITS}tpm = \"200,000\""), 4, "whole number"),
        (format!("{LIMITS}models = []"), 4, "names no model"),
        (format!("{LIMITS}burst = \"2m\""), 4, "from 0.1 to 60"),
        (format!("{LIMITS}rpm = 1\n[[providers.main.limits]]\nmodels = [\"a\"]"), 5, "already covers `a`"),
        (format!("{PROVIDER}api_key_env = \"MISSING_KEY\""), 3, "MISSING_KEY is not set"),
        (format!("{PROVIDER}api_key_env = \"sk-secret\""), 3, "not a key"),
        (format!("{PROVIDER}api_key = \"sk-secret\""), 3, "api_key_env"),
        (format!("{PROVIDER}base_url = \"https://me:secret@h\""), 3, "password"),
        (format!("{PROVIDER}base_url = \"localhost:8000\""), 3, "http://"),
        (format!("{PROVIDER}{PROVIDER}"), 3, "`main` is given twice"),
        ("\n[providers.az]\nkind = \"azure\"".into(), 2, "needs a `base_url`"),
        ("[providers.x]\nkind = \"OpenAl\"".into(), 2, "expected one of"),
        ("[providers.\"a/b\"]\nkind = \"openai\"".into(), 1, "a name may hold"),
        ("[providers.a]\nkind = \"anthropic\"\nexact_tokens = true".into(), 3, "estimates"),
        ("[server]\ntls_cert = \"chain.pem\"".into(), 2, "both `tls_cert` and `tls_key`"),
        ("[providers]\nmain = \"sk-secret\"".into(), 2, "invalid type: string"),
        ("[server]\nredis = \"http://:secret@h\"".into(), 2, "redis://"),
        ("[[budgets]]\nscope = \"fleet\"\nperiod = \"day\"".into(), 1, "`usd` or `tokens`"),
        ("[[budgets]]\nscope = \"fleet\"\nperiod = \"day\"\nusd = 0".into(), 4, "above zero"),
        ("[[budgets]]\nscope = \"fleet\"\nperiod = \"day\"\nusd = 1\nnames = [\"a\"]".into(), 1, "`scope`"),
        ("[prices.m]\ninput = -1\noutput = 1".into(), 2, "US dollars"),
        ("[alerts]\nwebhook = \"hooks.test/secret\"".into(), 2, "http://"),
        (format!("{PROVIDER}[routes.r]\ntargets = [\n\"main/a\",\n\"r\"]"), 6, "never a route"),
        (format!("{PROVIDER}[routes.r]\ntargets = [\"main/a\", [\"main/a\"]]"), 4, "twice"),
        ("[routes.r]\ntargets = [[]]".into(), 2, "needs a target"),
        ("[breaker]\nfailure_rate = 50".into(), 2, "up to 1"),
        ("[guards]\noff = [\"loops\"]".into(), 2, "expected one of"),
        ("[timeouts]\nconnect = 0".into(), 2, "above zero"),
        ("[profiles.x]\nbackoff = -1".into(), 2, "a duration"),
        ("[profiles.x]\nfactor = nan".into(), 2, "`factor` must be"),
    ] {
        let error = read(&text).unwrap_err();
        assert!(
            error.line == line && error.message.contains(cause) && !error.message.contains("secret"),
            "{text}: {error}"
        );
    }
}

#[test]
fn every_unset_variable_is_named_at_once() {
    let keys = "api_key_env = ['KEY', 'ONE', 'sk-secret', 'TWO']\nheaders_env = { x-a = 'ONE', x-b = 'THREE' }";
    let error = read(&format!("{PROVIDER}{keys}\n[alerts]\nwebhook_env = 'FOUR'")).unwrap_err();
    assert_eq!((error.line, &*error.message), (3, "these environment variables are not set: ONE, TWO, THREE, FOUR"));
}

#[test]
fn a_profile_inherits_the_defaults_of_its_queue() {
    let settings =
        read("[profiles.nightly]\nqueue = \"batch\"\nmax_wait = \"1h\"\n[profiles.interactive]\njitter = 0").unwrap();
    let (nightly, interactive) = (settings.profiles["nightly"], settings.profiles["interactive"]);
    assert_eq!((nightly.retry, nightly.max_wait.as_secs()), (settings.profiles["batch"].retry, 3600));
    assert_eq!((interactive.retry.max_retries, interactive.retry.jitter.as_millis()), (2, 0));
}

#[test]
fn a_provider_from_the_environment_does_not_change_a_routes_targets() {
    let mut settings = read(&format!("{PROVIDER}[routes.smart]\ntargets = ['main/m']")).unwrap();
    environment::adopt_upstreams(&mut settings, &|name| (name == "GOOGLE_GEMINI_BASE_URL").then(|| "http://h".into()))
        .unwrap();
    assert!(settings.to_string().contains("main/m"), "{settings}");
}
