//! The control socket's messages: one line of JSON each way, for each connection.

use std::{net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    config::{AddressRange, edit::Keys},
    guard::entries::Kind,
};

/// Room for the largest list, given on standard input.
pub const MAX_REQUEST_BYTES: u64 = 1 << 30;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Answered with [`crate::status::Status`].
    Status,
    /// Answered with the text.
    Config,
    /// Answered with [`Row`]s.
    List {
        all: bool,
    },

    // These are answered with `Done`.
    Set {
        name: String,
        keys: Keys,
        lasting: Option<Duration>,
    },
    Unset {
        name: String,
        lasting: Option<Duration>,
    },
    Reload,
    Detach,
    Add(Addition),
    Remove {
        kind: Kind,
        ranges: Vec<AddressRange>,
    },
}

/// A `block` or an `allow`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Addition {
    pub kind: Kind,
    pub ranges: Vec<AddressRange>,
    pub lasting: Option<Duration>,
    pub reason: Option<String>,
    pub force: bool,
    /// Where the person who typed the command is logged in from.
    pub ssh_clients: Vec<IpAddr>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response<T> {
    Ok(T),
    Error(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Done {
    pub message: String,
    pub warnings: Vec<String>,
}

impl Done {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), warnings: Vec::new() }
    }
}

/// One line of `limiter list`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    /// `allow`, `block`, `ban`, or `would-ban` for a rule that only observes.
    pub kind: String,
    /// None for a row that stands for a whole large file.
    pub address: Option<AddressRange>,
    pub entries: usize,
    /// `command`, `configuration`, `FILE:LINE` or `rule NAME`.
    pub origin: String,
    pub reason: Option<String>,
    /// Seconds left, and the time in RFC 3339.
    pub expires_in: Option<f64>,
    pub expires_at: Option<String>,
}
