//! Where a fleet's store is, and how to log in without showing the password.

use std::{
    fs,
    net::{IpAddr, ToSocketAddrs},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use redis::{Client, ConnectionAddr, TlsCertificates};

use crate::{config::fleet::StoreUrl, files, text::printable};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    pub url: StoreUrl,
    pub fleet: String,
    /// They are read for each connection, so a new password needs no reload.
    pub password_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
}

impl Access {
    /// It connects to nothing yet.
    pub fn client(&self) -> Result<Client> {
        let mut info = self.url.connection();
        if let Some(password) = self.password()? {
            info = info.clone().set_redis_settings(info.redis_settings().clone().set_password(password));
        }
        let Some(path) = &self.ca_file else { return Ok(Client::open(info)?) };
        let roots = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        Client::build_with_tls(info, TlsCertificates { client_tls: None, root_cert: Some(roots) })
            .with_context(|| format!("{} is not a PEM certificate", path.display()))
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
        let Some(path) = &self.password_file else {
            return Ok(self.url.connection().redis_settings().password().map(Into::into));
        };
        let text = files::read(path, 1 << 20)?;
        let password = text.trim();
        ensure!(password.lines().count() == 1, "{} should hold the password alone, on one line", path.display());
        Ok(Some(password.into()))
    }

    /// An error as one line. A server may quote what it was sent, so the password is taken out.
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
        format!("cannot use the fleet's store at {}: {text}", self.url.address())
    }
}
