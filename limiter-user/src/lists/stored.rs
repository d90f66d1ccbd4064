//! The changes to blocks, allows and bans, as their journal holds them. The names here are format version 1.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::entries::{Kind, Owner};
use crate::{files::journal::Journal, types::addresses::AddressRange};

/// Milliseconds since 1970. The wall clock is the only one that means the same after a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WallTime(pub u64);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Add {
        kind: Kind,
        ranges: Vec<AddressRange>,
        until: Option<WallTime>,
        reason: Option<String>,
        forced: bool,
        #[serde(default, skip_serializing_if = "Owner::is_default")]
        owner: Owner,
    },
    /// To remove a block also lifts the bans that are named.
    Remove {
        kind: Kind,
        ranges: Vec<AddressRange>,
        #[serde(rename = "pardons")]
        unbans: Vec<AddressRange>,
        /// With none, the entries of every owner go.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        owner: Option<Owner>,
    },
    Ban {
        range: AddressRange,
        rule: String,
        length_ms: u64,
        until: WallTime,
        forgotten: WallTime,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        spoofable: bool,
    },
    /// The list files that had entries when they were last read.
    Lists(Vec<PathBuf>),
}

impl Change {
    pub fn shifted(mut self, milliseconds: i64) -> Self {
        let times = match &mut self {
            Self::Add { until, .. } => [until.as_mut(), None],
            Self::Ban { until, forgotten, .. } => [Some(until), Some(forgotten)],
            Self::Remove { .. } | Self::Lists(_) => [None, None],
        };
        times.into_iter().flatten().for_each(|time| time.0 = time.0.saturating_add_signed(milliseconds));
        self
    }
}

pub type Store = Journal<Change>;

#[cfg(test)]
mod tests;
