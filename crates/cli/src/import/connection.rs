//! The address, credentials and headers with which a deployment is called.

use super::address::Address;
use super::notes::Heading;
use super::section::{Reason, Section};
use super::settings::Defaults;
use super::variables::{holds_secret, referenced};
use super::vendors::{COMPATIBLE, Vendor};

/// What people write as the `api_key` of a server that takes none, in lower case and without punctuation.
const PLACEHOLDERS: &str = "none null empty dummy dummykey fake fakekey fakeapikey notneeded notrequired nokey \
                            nokeyrequired nokeyneeded notused unused na anything placeholder ollama lmstudio";
/// The headers whose values are copied. Any other may hold a secret.
const PUBLIC_HEADERS: &str = "accept anthropic-beta anthropic-version content-type http-referer openai-beta \
                              openai-organization openai-project referer user-agent x-title";
const GETS_CALLERS_KEY: &str = "so the provider has no `api_key_env`, and gets the API key that the caller sends";

type Pairs = Vec<(String, String)>;

/// Deployments with equal connections share a provider.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Connection {
    pub kind: &'static str,
    pub url: Option<String>,
    /// The variable that holds the API key.
    pub key: Option<String>,
    /// The provider's other settings that are text.
    pub settings: Vec<(&'static str, String)>,
    pub headers: Pairs,
    /// Headers with the variables that hold their values.
    pub secret_headers: Pairs,
    /// In milliseconds.
    pub timeouts: Vec<(&'static str, u64)>,
}

impl Connection {
    pub fn read(
        params: &mut Section,
        vendor: &Vendor,
        address: Address,
        model: &str,
        defaults: &Defaults,
    ) -> Result<Connection, Reason> {
        let mut connection = Connection { kind: address.kind, url: address.url, ..Connection::default() };
        match vendor.kind {
            "bedrock" => connection.read_aws(params, model)?,
            "vertex" => connection.read_google(params)?,
            "azure" => connection.read_azure(params, vendor, defaults)?,
            _ => connection.read_key(params, vendor)?,
        }
        connection.read_headers(params)?;
        for (key, setting) in [("timeout", "reply"), ("stream_timeout", "first_content")] {
            connection.timeouts.extend(params.seconds(key).map(|seconds| (setting, (seconds * 1e3).round() as u64)));
        }
        Ok(connection)
    }

    fn set(&mut self, setting: &'static str, value: Option<String>) {
        self.settings.extend(value.map(|value| (setting, value)));
    }

    /// What a provider with this connection is called, if no other provider wants the name.
    pub fn name(&self, vendor: &Vendor) -> String {
        match (vendor.name(), self.kind) {
            ("openai", COMPATIBLE) => self.place().unwrap_or(COMPATIBLE.into()),
            ("openai", kind) => kind.into(),
            (name, _) => name.into(),
        }
    }

    /// The region, or the telling part of the host's name.
    pub fn place(&self) -> Option<String> {
        if let Some((_, region)) = self.settings.iter().find(|(setting, _)| *setting == "region") {
            return Some(region.clone());
        }
        let uri: http::Uri = self.url.as_ref()?.parse().ok()?;
        let label = uri.host()?.split('.').find(|label| !["api", "www"].contains(label))?;
        let is_local = label == "host" || !label.starts_with(|c: char| c.is_ascii_alphabetic());
        Some(if is_local { "server" } else { label }.into())
    }

    fn read_key(&mut self, params: &mut Section, vendor: &Vendor) -> Result<(), Reason> {
        let variables = &params.context.variables;
        let Some(raw) = params.raw("api_key")? else {
            // A server of one's own needs no key, but LiteLLM sends it one if its variable is set.
            let optional =
                Some(format!("{}_API_KEY", vendor.name().to_uppercase())).filter(|key| variables.is_set(key));
            self.key = variables.first_name(&vendor.key_variables).or(optional);
            if self.key.is_none() {
                params.note(Heading::Changed, "api_key", format!("not given, {GETS_CALLERS_KEY}"));
            }
            return Ok(());
        };
        if raw.starts_with("oidc/") {
            return Err("Tidegate does not fetch an `api_key` by OIDC".into());
        }
        let letters = raw.to_lowercase().trim_start_matches("sk-").replace(['-', '_', ' ', '/'], "");
        if [COMPATIBLE, "ollama"].contains(&self.kind) && PLACEHOLDERS.split(' ').any(|word| word == letters) {
            params.note(Heading::LeftOut, "api_key", format!("a placeholder, {GETS_CALLERS_KEY}"));
        } else {
            self.key = Some(params.variable_for("api_key", &raw, &format!("{}_API_KEY", self.name(vendor))));
        }
        Ok(())
    }

    fn read_azure(&mut self, params: &mut Section, vendor: &Vendor, defaults: &Defaults) -> Result<(), Reason> {
        if params.has("api_key") || self.kind == COMPATIBLE {
            return self.read_key(params, vendor);
        }
        let mut uses_entra = defaults.entra;
        match params.raw("azure_ad_token")? {
            Some(token) if token.starts_with("oidc/") => uses_entra = true,
            Some(token) => {
                self.key = Some(params.variable_for("azure_ad_token", &token, "AZURE_AD_TOKEN"));
                return Ok(());
            }
            None => {}
        }
        for key in ["tenant_id", "client_id", "client_secret"] {
            let Some(raw) = params.raw(key)? else { continue };
            uses_entra = true;
            let variable = format!("AZURE_{}", key.to_uppercase());
            if referenced(&raw) != Some(&variable) {
                params.note(
                    Heading::ToDo,
                    key,
                    format!("Tidegate reads one such value for all providers, from {variable}"),
                );
            }
        }
        self.set("auth", uses_entra.then(|| "entra".into()));
        if uses_entra { Ok(()) } else { self.read_key(params, vendor) }
    }

    fn read_aws(&mut self, params: &mut Section, model: &str) -> Result<(), Reason> {
        let context = params.context;
        let in_arn = model.strip_prefix("arn:").and_then(|arn| arn.split(':').nth(2)).map(String::from);
        let region = location(params, "aws_region_name", &["AWS_REGION", "AWS_DEFAULT_REGION"], || {
            in_arn.or_else(|| context.variables.value("AWS_REGION_NAME", &context.notes))
        })?;
        if region.is_none() {
            params.note(
                Heading::ToDo,
                "aws_region_name",
                "Tidegate takes the region from AWS_REGION or the AWS profile",
            );
        }
        self.set("region", region);
        self.key = params.secret("api_key", "BEDROCK_API_KEY")?;
        if self.key.is_some() {
            return Ok(());
        }
        self.set("role_arn", params.text("aws_role_name")?);
        if let Some(profile) = params.text("aws_profile_name")? {
            self.set("aws_profile", Some(profile));
            return Ok(());
        }
        let mut secret = |key: &str| params.secret(key, key);
        let (id, key) = (secret("aws_access_key_id")?, secret("aws_secret_access_key")?);
        let token = secret("aws_session_token")?;
        let given = [(&id, "AWS_ACCESS_KEY_ID"), (&key, "AWS_SECRET_ACCESS_KEY"), (&token, "AWS_SESSION_TOKEN")];
        // AWS's credential chain reads the standard variables by itself.
        if given.iter().any(|(name, standard)| name.as_ref().is_some_and(|name| name != standard)) {
            self.set("access_key_id_env", id.or(Some("AWS_ACCESS_KEY_ID".into())));
            self.set("secret_access_key_env", key.or(Some("AWS_SECRET_ACCESS_KEY".into())));
            self.set("session_token_env", token);
        }
        Ok(())
    }

    fn read_google(&mut self, params: &mut Section) -> Result<(), Reason> {
        let context = params.context;
        let from = |names: &[&str]| context.variables.first_value(names, &context.notes);
        let project = location(params, "vertex_project", &["GOOGLE_CLOUD_PROJECT"], || from(&["VERTEXAI_PROJECT"]))?;
        if project.is_none() {
            let text = "Tidegate takes the project from GOOGLE_CLOUD_PROJECT or the credentials";
            params.note(Heading::ToDo, "vertex_project", text);
        }
        self.set("project", project);
        let region = location(params, "vertex_location", &[], || from(&["VERTEXAI_LOCATION", "VERTEX_LOCATION"]))?;
        if region.is_none() {
            let text = "not given, so calls go to the region `global`, where LiteLLM's default is `us-central1`";
            params.note(Heading::Changed, "vertex_location", text);
        }
        self.set("region", region);
        let key = "vertex_credentials";
        let stated = params.take(key).map(|value| match value.as_str() {
            Some(text) => text.trim().to_owned(),
            // The JSON of a service account, written as a mapping.
            None => format!("{{{}}}", params.model.as_deref().unwrap_or_default()),
        });
        let implied = || context.variables.is_set("VERTEXAI_CREDENTIALS").then(|| "$VERTEXAI_CREDENTIALS".into());
        match stated.or_else(implied) {
            Some(path) if referenced(&path).is_none() && path.ends_with(".json") => {
                self.set("credentials_file", Some(context.variables.expand(&path, &context.notes)?));
            }
            raw => self.set("credentials_env", raw.map(|raw| params.variable_for(key, &raw, key))),
        }
        Ok(())
    }

    fn read_headers(&mut self, params: &mut Section) -> Result<(), Reason> {
        if let Some(organization) = params.raw("organization")? {
            self.add_header(params, "organization", "openai-organization", organization);
        }
        for key in ["headers", "extra_headers"] {
            let mut headers = params.section(key);
            for name in headers.keys() {
                let raw = headers.raw(&name);
                if let Some(raw) = headers.or_note(&name, raw) {
                    self.add_header(&headers, &name, &name.to_lowercase(), raw);
                }
            }
        }
        Ok(())
    }

    fn add_header(&mut self, section: &Section, key: &str, name: &str, raw: String) {
        if ["accept-encoding", "connection"].contains(&name) {
            return section.note(Heading::LeftOut, key, "Tidegate sets this header itself");
        }
        if holds_secret(name) {
            return section.malformed(key, "a header's name");
        }
        for headers in [&mut self.headers, &mut self.secret_headers] {
            headers.retain(|(earlier, _)| earlier != name);
        }
        let may_sign_in = raw.contains("://") && raw.contains(['@', '?']);
        let is_secret = !PUBLIC_HEADERS.split(' ').any(|public| public == name) || holds_secret(&raw) || may_sign_in;
        if is_secret || referenced(&raw).is_some() || raw.contains("${") || raw.starts_with("Bearer ") {
            self.secret_headers.push((name.into(), section.variable_for(key, &raw, name)));
        } else {
            self.headers.push((name.into(), raw));
        }
    }
}

/// A region or project. It is `None` if it refers to a variable that Tidegate itself reads when it starts.
fn location(
    params: &mut Section,
    key: &str,
    read_at_start: &[&str],
    default: impl FnOnce() -> Option<String>,
) -> Result<Option<String>, Reason> {
    let context = params.context;
    Ok(match params.raw(key)? {
        Some(raw) if referenced(&raw).is_some_and(|name| read_at_start.contains(&name)) => None,
        Some(raw) => Some(context.variables.expand(&raw, &context.notes)?),
        None => default(),
    })
}
