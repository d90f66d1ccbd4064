//! `[fleet]`, and the files of rules that a fleet's hosts share.

use super::key;
use std::{
    fmt,
    path::{Path, PathBuf},
};

use limiter_ebpf::abi::verdict::RuleId;
use redis::{ConnectionInfo, IntoConnectionInfo};
use toml_edit::Document;
use url::Url;

use super::{
    Config, Problem, Rule, Texts,
    section::{Section, label, path},
};
use crate::types::{Parsed, text::quoted};

pub const MAX_PUBLISHED_BYTES: u64 = 2 << 20;
/// Goes before the name of a published rule when the host has one of that name too.
pub const PREFIX: &str = "fleet/";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fleet {
    pub url: StoreUrl,
    pub name: String,
    /// What `fleet status` calls this host.
    pub host: Option<String>,
    /// The paths are as written, relative to the configuration file.
    pub files: Credentials,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Credentials {
    pub password: Option<PathBuf>,
    pub ca: Option<PathBuf>,
    /// This host's own certificate, and its key unless that is in the same file.
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

impl Credentials {
    /// Gives those that are set, by their keys in the configuration.
    pub fn named(&self) -> impl Iterator<Item = (&'static str, &PathBuf)> {
        let all = [&self.password, &self.ca, &self.certificate, &self.key];
        [key::PASSWORD_FILE, key::CA_FILE, key::CERT_FILE, key::KEY_FILE]
            .iter()
            .zip(all)
            .filter_map(|(&key, path)| Some((key, path.as_ref()?)))
    }

    pub fn relative_to(&self, folder: &Path) -> Self {
        let join = |path: &Option<PathBuf>| path.as_ref().map(|path| folder.join(path));
        let Self { password, ca, certificate, key } = self;
        Self { password: join(password), ca: join(ca), certificate: join(certificate), key: join(key) }
    }
}

impl Fleet {
    pub(super) fn read(section: &Section) -> Result<Self, Problem> {
        let fleet = Self {
            url: section.require(key::URL, "\"redis://127.0.0.1:6379\"", StoreUrl::parse)?,
            name: section.get(key::NAME, name)?.unwrap_or_else(|| "default".into()),
            host: section.get(key::HOST, label(128))?,
            files: Credentials {
                password: section.get(key::PASSWORD_FILE, path)?,
                ca: section.get(key::CA_FILE, path)?,
                certificate: section.get(key::CERT_FILE, path)?,
                key: section.get(key::KEY_FILE, path)?,
            },
        };
        if fleet.files.password.is_some() && fleet.url.connection().redis_settings().password().is_some() {
            return Err(section.problem(key::PASSWORD_FILE, "the url has a password too; keep one of them"));
        }
        if !fleet.url.0.username().is_empty() && fleet.url.0.password().is_none() && fleet.files.password.is_none() {
            let why = "what comes before @ could be a user or a password; write redis://:PASSWORD@HOST for a \
                       password, or give a password_file for the user";
            return Err(section.problem(key::URL, why));
        }
        if let Some((key, _)) = fleet.files.named().find(|&(key, _)| key != key::PASSWORD_FILE)
            && !matches!(fleet.url.0.scheme(), "rediss" | "valkeys")
        {
            return Err(section.problem(key, "it needs a url that starts with rediss://"));
        }
        if fleet.files.key.is_some() && fleet.files.certificate.is_none() {
            return Err(section.problem(key::KEY_FILE, "it needs the certificate that goes with it, in cert_file"));
        }
        Ok(fleet)
    }
}

/// It names keys in the store, and a folder.
fn name(text: &str) -> Parsed<String> {
    let allowed = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
    let fits = (1..=64).contains(&text.len()) && text.chars().all(allowed);
    fits.then(|| text.into()).ok_or_else(|| "use 1 to 64 letters, digits, dots, - and _".into())
}

/// Never shown with its password.
#[derive(Clone, PartialEq, Eq)]
pub struct StoreUrl(Url);

impl StoreUrl {
    fn parse(text: &str) -> Parsed<Self> {
        const FORMS: &str = "expected redis://HOST:PORT, rediss://HOST:PORT or unix:///PATH; a password with \
                             punctuation belongs in password_file";
        let url = redis::parse_redis_url(text).ok_or(FORMS)?;
        url.clone().into_connection_info().map_err(|_| FORMS)?;
        // Either way, part of a password has been taken for something else.
        let misread = url.host().is_some() && url[url::Position::BeforePath..].contains('@');
        if misread || url.fragment().is_some() {
            return Err(FORMS.into());
        }
        Ok(Self(url))
    }

    pub fn connection(&self) -> ConnectionInfo {
        self.0.clone().into_connection_info().expect("it was tried when it was read")
    }

    /// Gives the address, for messages.
    pub fn address(&self) -> String {
        self.connection().addr().to_string()
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut shown = self.0.clone();
        // A user with no password would not load again.
        if shown.password().is_some() {
            _ = (shown.set_password(None), shown.set_username(""));
        }
        shown.set_query(None);
        for (key, value) in self.0.query_pairs().filter(|(key, _)| ["db", "user"].contains(&key.as_ref())) {
            shown.query_pairs_mut().append_pair(&key, &value);
        }
        shown.as_str().fmt(formatter)
    }
}

impl fmt::Debug for StoreUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// Reads the rules of a file for `fleet apply`.
pub fn published(text: &str) -> Result<Vec<Rule>, Problem> {
    if text.len() as u64 > MAX_PUBLISHED_BYTES {
        return Err(Problem::new(None, format!("a fleet's rules can take up to {} MiB", MAX_PUBLISHED_BYTES >> 20)));
    }
    let config = Config::read_unresolved(&Texts::of(text))?;
    let document = Document::parse(text)?;
    match document.iter().find(|(key, _)| !key::OF_PUBLISHED.contains(key)) {
        None => Ok(config.rules),
        Some((key, _)) => Err(Problem::new(
            document.key(key).and_then(|key| key.span()),
            format!("a fleet shares only [[rule]] tables; {} belongs in each host's own file", quoted(key)),
        )),
    }
}

impl Config {
    /// A rule for the fleet needs a fleet.
    pub fn check_fleet(&self) -> Result<(), Problem> {
        match self.rules.iter().find(|rule| rule.limit.fleet && self.fleet.is_none()) {
            None => Ok(()),
            Some(rule) => Err(Problem::new(
                rule.span.clone(),
                format!("scope: rule {} is for a fleet, and there is no [fleet] section", quoted(&rule.name)),
            )),
        }
    }

    /// Puts the fleet's rules beside this host's own.
    pub fn adopt(&mut self, published: &[Rule]) -> Result<(), Problem> {
        if self.rules.len() + self.services.len() + published.len() > RuleId::COUNT as usize {
            let why = format!("with the fleet's, there are more than {} rules and services", RuleId::COUNT);
            return Err(Problem::new(None, why));
        }
        let mut names: std::collections::HashSet<_> = self.rules.iter().map(|rule| rule.name.clone()).collect();
        for rule in published {
            let mut name = rule.name.clone();
            while !names.insert(name.clone()) {
                name.insert_str(0, PREFIX);
            }
            self.rules.push(Rule { name, published: Some(rule.name.clone()), span: None, ..rule.clone() });
        }
        self.check_lists()
    }
}

#[cfg(test)]
mod tests;
