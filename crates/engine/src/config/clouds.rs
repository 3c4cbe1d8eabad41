//! The settings of Bedrock, Vertex and Entra: where the provider is, and how Tidegate signs in to it.

use std::path::Path;

use toml::Spanned;

use super::environment::{Variables, first_set};
use super::resolve::locate;
use super::secrets::secret_from_env;
use super::text::{SpanError, error_at};
use super::{BaseUrl, Key, Kind, file};
use crate::login::{Hidden, Source, aws, entra, google};

const BEDROCK_TOKEN: &str = "AWS_BEARER_TOKEN_BEDROCK";

#[derive(Clone, Debug)]
pub(crate) struct Location {
    pub region: String,
    /// Set for Vertex.
    pub project: Option<String>,
}

impl Location {
    pub(super) fn default_url(&self) -> Option<BaseUrl> {
        let host = match (&self.project, &*self.region) {
            (None, region) => format!("bedrock-runtime.{region}.amazonaws.com"),
            (_, "global") => "aiplatform.googleapis.com".into(),
            (_, region @ ("us" | "eu")) => format!("aiplatform.{region}.rep.googleapis.com"),
            (_, region) => format!("{region}-aiplatform.googleapis.com"),
        };
        Some(format!("https://{host}").parse::<BaseUrl>().ok()?.marked_default())
    }

    /// The part of Vertex's paths that names the project and the region.
    pub fn vertex_path(&self) -> String {
        format!("projects/{}/locations/{}", self.project.as_deref().unwrap_or_default(), self.region)
    }
}

fn text(setting: &Option<Spanned<String>>) -> Option<String> {
    setting.as_ref().map(|text| text.get_ref().trim().to_owned())
}

fn from_env(names: &[&'static str], variable: Variables) -> Option<String> {
    first_set(names, variable).map(|(_, value)| value.trim().to_owned())
}

/// Checks a region or a project, which becomes part of a host name or a path.
fn checked_id(id: String, punctuation: &str, at: &Spanned<String>, what: &str) -> Result<String, SpanError> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || punctuation.contains(c);
    let is_valid = id.starts_with(|c: char| c.is_ascii_alphanumeric()) && id.chars().all(is_allowed);
    if is_valid { Ok(id) } else { Err(error_at(at, format!("expected {what}"))) }
}

/// AWS's regions end in a separate number, as in `us-east-1`, and Google's do not.
fn ends_in_number(region: &str) -> bool {
    region.rsplit_once('-').is_some_and(|(_, last)| last.parse::<u8>().is_ok())
}

/// The provider's location if it is a cloud, and its sign-in unless it `has_api_key`.
pub(super) fn resolve(
    name: &Spanned<String>,
    raw: &file::Provider,
    has_api_key: bool,
    folder: &Path,
    variable: Variables,
) -> Result<(Option<Location>, Option<Key>), SpanError> {
    let for_aws =
        [&raw.aws_profile, &raw.role_arn, &raw.access_key_id_env, &raw.secret_access_key_env, &raw.session_token_env];
    let for_aws = for_aws.into_iter().flatten().next();
    let for_google = raw.credentials_file.as_ref().or(raw.credentials_env.as_ref());
    for (setting, is_allowed, kinds) in [
        (raw.region.as_ref(), raw.kind.cloud().is_some(), "`bedrock` and `vertex`"),
        (for_aws, raw.kind == Kind::Bedrock, "`bedrock`"),
        (for_google.or(raw.project.as_ref()), raw.kind == Kind::Vertex, "`vertex`"),
    ] {
        if let Some(setting) = setting.filter(|_| !is_allowed) {
            return Err(error_at(setting, format!("this setting is only for {kinds} providers")));
        }
    }
    let names_login = for_aws.or(for_google).is_some() || raw.auth.is_some();
    if has_api_key && names_login {
        return Err(error_at(name, "this provider has both an API key and another way to sign in"));
    }
    let (location, login) = match (raw.kind, &raw.auth) {
        (Kind::Azure | Kind::Anthropic, Some(auth)) => return Ok((None, Some(entra(auth, raw, variable)?))),
        (_, Some(auth)) => {
            return Err(error_at(auth, "Entra is only for `azure` providers, and `anthropic` on Foundry"));
        }
        (Kind::Bedrock, _) => bedrock(name, raw, names_login, variable)?,
        (Kind::Vertex, _) => vertex(name, raw, folder, variable)?,
        _ => return Ok((None, None)),
    };
    Ok((Some(location), (!has_api_key).then_some(login)))
}

fn bedrock(
    name: &Spanned<String>,
    raw: &file::Provider,
    names_login: bool,
    variable: Variables,
) -> Result<(Location, Key), SpanError> {
    let (profile, role_arn) = (text(&raw.aws_profile), text(&raw.role_arn));
    let region = text(&raw.region)
        .or_else(|| from_env(&["AWS_REGION", "AWS_DEFAULT_REGION"], variable))
        .or_else(|| aws::profile_region(profile.as_deref()))
        .ok_or_else(|| error_at(name, "kind `bedrock` needs a `region`, since AWS_REGION is not set"))?;
    let region = checked_id(region, "-", raw.region.as_ref().unwrap_or(name), "a region such as `us-east-1`")?;
    if let Some(at) = raw.region.as_ref().filter(|_| !ends_in_number(&region)) {
        return Err(error_at(at, "expected a region such as `us-east-1`"));
    }
    if let Some(role) = raw.role_arn.as_ref().filter(|role| !role.get_ref().trim().starts_with("arn:")) {
        return Err(error_at(role, "expected an ARN such as `arn:aws:iam::123456789012:role/NAME`"));
    }
    let secret = |setting: &Option<_>| setting.as_ref().map(|name| secret_from_env(name, variable)).transpose();
    let keys =
        match (secret(&raw.access_key_id_env)?, secret(&raw.secret_access_key_env)?, secret(&raw.session_token_env)?) {
            (None, None, None) => None,
            (Some(_), Some(_), _) if profile.is_some() => {
                return Err(error_at(name, "this provider has both keys and a profile"));
            }
            (Some(id), Some(key), token) => {
                Some(aws_credential_types::Credentials::new(id, key, token, None, "tidegate"))
            }
            _ => return Err(error_at(name, "`access_key_id_env` and `secret_access_key_env` go together")),
        };
    let token = from_env(&[BEDROCK_TOKEN], variable).filter(|_| !names_login);
    let bearer = token.and_then(|token| Key::new(Kind::Bedrock, &format!("${BEDROCK_TOKEN}"), &token));
    let base = match (text(&raw.access_key_id_env), &profile) {
        (Some(name), _) => format!("${name}"),
        (None, Some(profile)) => format!("AWS profile {profile}"),
        (None, None) => "AWS's credential chain".into(),
    };
    let description = role_arn.as_ref().map_or(base.clone(), |role| format!("role {role}, through {base}"));
    let account = format!("{region} {description}");
    let source = Source::Aws(aws::Source { region: region.clone(), keys, profile, role_arn });
    Ok((Location { region, project: None }, bearer.unwrap_or_else(|| Key::signing_in(source, &description, &account))))
}

fn vertex(
    name: &Spanned<String>,
    raw: &file::Provider,
    folder: &Path,
    variable: Variables,
) -> Result<(Location, Key), SpanError> {
    let in_file = |path: &str| google::Source::File(locate(folder, path));
    // The value is not echoed, since it may be the credentials themselves.
    let existing = |path: &str, at| match locate(folder, path).is_file() {
        true => Ok(in_file(path)),
        false => Err(error_at(at, "there is no such file")),
    };
    let (source, description, at) = match (&raw.credentials_file, &raw.credentials_env) {
        (Some(_), Some(at)) => {
            return Err(error_at(at, "this provider has both `credentials_file` and `credentials_env`"));
        }
        (Some(path), None) => (existing(path.get_ref(), path)?, path.get_ref().clone(), path),
        (None, Some(at)) => {
            let value = secret_from_env(at, variable)?;
            let source =
                if value.starts_with('{') { google::Source::Json(Hidden(value)) } else { existing(&value, at)? };
            (source, format!("${}", at.get_ref()), at)
        }
        (None, None) => (google::Source::Default, "Google's application default credentials".into(), name),
    };
    let credentials = source.read().map_err(|error| error_at(at, error))?;
    let in_credentials = || {
        let default_file = || in_file(&from_env(&["GOOGLE_APPLICATION_CREDENTIALS"], variable)?).read().ok()?;
        let json = credentials.or_else(default_file)?;
        Some(json["project_id"].as_str().or(json["quota_project_id"].as_str())?.to_owned())
    };
    let project = text(&raw.project)
        .or_else(|| from_env(&["GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID"], variable))
        .or_else(in_credentials)
        .ok_or_else(|| error_at(name, "kind `vertex` needs a `project`, since GOOGLE_CLOUD_PROJECT is not set"))?;
    let project = checked_id(project, "-_.:", raw.project.as_ref().unwrap_or(name), "a project's id or number")?;
    let region = text(&raw.region).unwrap_or_else(|| "global".into());
    let region = checked_id(region, "-", raw.region.as_ref().unwrap_or(name), "a region such as `us-east5`")?;
    if let Some(at) = raw.region.as_ref().filter(|_| ends_in_number(&region)) {
        return Err(error_at(at, "expected a region such as `us-east5`"));
    }
    let location = Location { region, project: Some(project) };
    let key = Key::signing_in(Source::Google(source), &description, &location.vertex_path());
    Ok((location, key))
}

fn entra(auth: &Spanned<file::Auth>, raw: &file::Provider, variable: Variables) -> Result<Key, SpanError> {
    let url = text(&raw.base_url).ok_or_else(|| error_at(auth, "Entra needs the resource's `base_url`"))?;
    let names = ["AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET", "AZURE_FEDERATED_TOKEN_FILE"];
    let (identity, description) = match names.map(|name| from_env(&[name], variable)) {
        [Some(tenant), Some(client), Some(secret), _] => {
            (entra::Identity::ClientSecret { tenant, client, secret: Hidden(secret) }, "$AZURE_CLIENT_SECRET")
        }
        [Some(_), Some(_), None, Some(_)] => (entra::Identity::Workload, "a workload identity"),
        [_, client, None, None] => (entra::Identity::Ambient { client }, "the Azure CLI or a managed identity"),
        _ => {
            return Err(error_at(
                auth,
                "AZURE_TENANT_ID and AZURE_CLIENT_ID must be set along with the secret or token file",
            ));
        }
    };
    let is_foundry = raw.kind == Kind::Anthropic || url.contains(".services.ai.azure.com");
    let scope =
        if is_foundry { "https://ai.azure.com/.default" } else { "https://cognitiveservices.azure.com/.default" };
    Ok(Key::signing_in(
        Source::Entra(entra::Source { identity, scope }),
        &format!("Entra, with {description}"),
        "entra",
    ))
}
