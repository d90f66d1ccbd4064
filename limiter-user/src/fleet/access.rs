//! Where a fleet's store is, and how to log in without showing the password.

use std::{
    net::{IpAddr, ToSocketAddrs},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use redis::{Client, ClientTlsConfig, ConnectionAddr, TlsCertificates};

use crate::{
    config::fleet::{Credentials, StoreUrl},
    files,
    types::text::printable,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    pub url: StoreUrl,
    pub fleet: String,
    /// They are read for each connection, so a new password or certificate needs no reload.
    pub files: Credentials,
}

impl Access {
    /// It connects to nothing yet.
    pub fn client(&self) -> Result<Client> {
        let mut info = self.url.connection();
        if let Some(password) = self.password()? {
            info = info.clone().set_redis_settings(info.redis_settings().clone().set_password(password));
        }
        let Credentials { ca, certificate, key, .. } = &self.files;
        if ca.is_none() && certificate.is_none() {
            return Ok(Client::open(info)?);
        }
        let identity = |certificate: &Path| {
            let client_key = pem(key.as_deref().unwrap_or(certificate), "PRIVATE KEY")?;
            anyhow::Ok(ClientTlsConfig { client_cert: pem(certificate, "CERTIFICATE")?, client_key })
        };
        let certificates = TlsCertificates {
            client_tls: certificate.as_deref().map(identity).transpose()?,
            root_cert: ca.as_deref().map(|path| pem(path, "CERTIFICATE")).transpose()?,
        };
        Client::build_with_tls(info, certificates).context("cannot use the fleet's certificates")
    }

    /// It may wait for a name server.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let (ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. }) =
            self.url.connection().addr().clone()
        else {
            return Vec::new();
        };
        (host, port).to_socket_addrs().into_iter().flatten().map(|address| address.ip().to_canonical()).collect()
    }

    fn password(&self) -> Result<Option<String>> {
        let Some(path) = &self.files.password else {
            return Ok(self.url.connection().redis_settings().password().map(Into::into));
        };
        let text = files::read(path, 1 << 20)?;
        let password = text.trim();
        ensure!(password.lines().count() == 1, "{} should hold the password alone, on one line", path.display());
        Ok(Some(password.into()))
    }

    /// Gives an error as one line. A server may quote what it was sent, so the password is taken out.
    pub fn explain(&self, error: &anyhow::Error) -> String {
        let mut text = match error.downcast_ref::<redis::RedisError>() {
            Some(error) if error.is_timeout() => "it does not answer".into(),
            Some(error) => error.to_string(),
            None => format!("{error:#}"),
        };
        if let Some(password) = self.password().ok().flatten().filter(|password| !password.is_empty()) {
            text = text.replace(&password, "…");
        }
        let text: String = printable(&text).replace('\n', " ").chars().take(300).collect();
        let wants_certificate = text.contains("CertificateRequired") && self.files.certificate.is_none();
        let fix = if wants_certificate { "; give this host's certificate as cert_file and key_file" } else { "" };
        format!("cannot use the fleet's store at {}: {text}{fix}", self.url.address())
    }
}

/// Reads a PEM file that has a block of this kind.
fn pem(path: &Path, kind: &str) -> Result<Vec<u8>> {
    let text = files::read(path, 16 << 20)?;
    ensure!(text.contains(&format!("{kind}-----")), "{} holds no {} in PEM form", path.display(), kind.to_lowercase());
    Ok(text.into_bytes())
}
