//! Fetches a URL, within a cap on size and on time.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use http::{StatusCode, header};
use serde::{Deserialize, Serialize};
use ureq::{
    Agent, Proxy,
    tls::{Certificate, PemItem, RootCerts, TlsConfig, parse_pem},
};

use crate::{
    config::list::FeedUrl,
    files,
    types::{error::Hinted, text::printable},
};

/// This is several times the largest database of cities.
const MAX_BYTES: u64 = 256 << 20;
/// The most time for all of a fetch, and the longest silence within it.
const TIMEOUT: Duration = Duration::from_secs(300);
const SILENCE: Duration = Duration::from_secs(30);

/// What the server said of the version that is at hand, so that it need not send the same again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Validators {
    etag: Option<String>,
    last_modified: Option<String>,
}

pub enum Download {
    NotModified,
    Body(Vec<u8>, Validators),
}

/// The server has refused, and has perhaps said when to ask again.
#[derive(Debug, thiserror::Error)]
#[error("the server answered {status}")]
pub struct RetryAfter {
    status: StatusCode,
    pub delay: Option<Duration>,
}

/// `ca` has the certificates to trust in place of the system's.
pub fn download(url: &FeedUrl, ca: Option<&Path>, known: &Validators) -> Result<Download> {
    let fetch = || {
        let mut request = agent(url, ca)?.get(url.0.as_str());
        for (name, value) in [(header::IF_NONE_MATCH, &known.etag), (header::IF_MODIFIED_SINCE, &known.last_modified)] {
            if let Some(value) = value {
                request = request.header(name, value);
            }
        }
        let mut response = request.call().map_err(explain)?;
        let header = |name| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
        let validators = Validators { etag: header(header::ETAG), last_modified: header(header::LAST_MODIFIED) };
        match response.status() {
            StatusCode::NOT_MODIFIED if *known != Validators::default() => Ok(Download::NotModified),
            StatusCode::OK => {
                let length = response.body().content_length().unwrap_or(0);
                ensure!(length <= MAX_BYTES, "it is larger than the limit of {} MiB", MAX_BYTES >> 20);
                Ok(Download::Body(files::read_bytes(response.body_mut().as_reader(), MAX_BYTES)?, validators))
            }
            status => {
                let delay =
                    header(header::RETRY_AFTER).and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs);
                Err(RetryAfter { status, delay }.into())
            }
        }
    };
    fetch().with_context(|| format!("cannot fetch {url}"))
}

fn agent(url: &FeedUrl, ca: Option<&Path>) -> Result<Agent> {
    let is_tls = url.0.scheme() == "https";
    let roots = if is_tls { roots(ca)? } else { Vec::new() };
    #[expect(deprecated, reason = "the connection to a fleet's store already brings this provider")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls =
        TlsConfig::builder().unversioned_rustls_crypto_provider(provider).root_certs(RootCerts::new_with_certs(&roots));
    let config = Agent::config_builder()
        .tls_config(tls.build())
        // No redirect leads from HTTPS to HTTP, or from plain HTTP on this host to anywhere.
        .https_only(is_tls)
        .max_redirects(if is_tls { 5 } else { 0 })
        .proxy(Proxy::try_from_env().filter(|_| !url.is_local()))
        .http_status_as_error(false)
        .user_agent(concat!("limiter/", env!("CARGO_PKG_VERSION")))
        .timeout_global(Some(TIMEOUT))
        .timeout_resolve(Some(SILENCE))
        .timeout_connect(Some(SILENCE))
        .timeout_per_read(Some(SILENCE));
    Ok(config.build().new_agent())
}

fn roots(ca: Option<&Path>) -> Result<Vec<Certificate<'static>>> {
    let Some(path) = ca else {
        let found = rustls_native_certs::load_native_certs().certs;
        let none = Hinted::new("this host trusts no certificate").fix("install ca-certificates").fix("give a ca_file");
        ensure!(!found.is_empty(), none);
        return Ok(found.iter().map(|certificate| Certificate::from_der(certificate).to_owned()).collect());
    };
    let certificate = |item| if let Ok(PemItem::Certificate(certificate)) = item { Some(certificate) } else { None };
    let found: Vec<_> = parse_pem(files::read(path, 16 << 20)?.as_bytes()).filter_map(certificate).collect();
    ensure!(!found.is_empty(), "{} holds no certificate in PEM form", path.display());
    Ok(found)
}

/// Some errors quote the URL, which may hold a token.
fn explain(error: ureq::Error) -> anyhow::Error {
    match error {
        ureq::Error::RequireHttpsOnly(_) => anyhow!("it redirects to plain HTTP"),
        ureq::Error::BadUri(_) => anyhow!("it, or where it redirects to, is not a valid URL"),
        ureq::Error::Io(error) => error.into(),
        other => anyhow!(printable(&other.to_string())),
    }
}
