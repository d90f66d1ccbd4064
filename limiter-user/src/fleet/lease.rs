//! What a host asks for, and what it is answered.
//!
//! A host has one report out at a time, and takes up only the answer to that one. So it never holds more than the
//! greater of what it reported and what it was answered, and that much is kept from the other hosts.

use std::time::Duration;

use limiter_ebpf::algorithms::share::Share;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

use super::{Label, StoreTime};

/// An answer holds for this long, from when its report was made. The host then keeps no more than its fallback.
pub const LEASE: Duration = Duration::from_secs(3);
/// After this much silence the others take what a host had beyond its fallback, and leave it all of that.
pub const SILENT: Duration = Duration::from_millis(3500);
/// By now they have given way, or their own leases have ended, so a host that had less takes its whole fallback.
pub const ALONE: Duration = Duration::from_secs(8);
/// A host that is silent for this long is taken to be gone for good.
pub const FORGOTTEN: Duration = Duration::from_secs(3600);

/// A limit that is shared out: a rule's total, or one key of a rule.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Subject {
    Key(u64),
    Total(Label),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub subject: Subject,
    /// What has lately been offered to the host.
    #[serde(with = "parts")]
    pub demand: Share,
    #[serde(with = "parts")]
    pub held: Share,
    #[serde(with = "parts")]
    pub fallback: Share,
    /// Tokens that it gave up with part of its share, out of the whole burst.
    #[serde(with = "parts")]
    pub freed: Share,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// The number is drawn at random.
    pub number: u64,
    pub time: StoreTime,
    pub host: Label,
    /// The fleet as the host last knew it, unless it has left since.
    #[serde(rename = "standing")]
    pub membership: Option<Membership>,
    /// The version of the published rules that it runs, and why that is not the latest.
    pub version: u32,
    pub problem: Option<Label>,
    pub claims: Vec<Claim>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    /// Changes when the store has lost its data.
    pub epoch: u64,
    pub hosts: u16,
    /// The host's fallback for a total that every host has.
    #[serde(with = "parts")]
    pub part: Share,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    #[serde(with = "parts")]
    pub share: Share,
    #[serde(with = "parts")]
    pub fallback: Share,
    /// Tokens that come with a larger share.
    #[serde(with = "parts")]
    pub tokens: Share,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// The number of the report.
    pub number: u64,
    /// The [`super::plan::Plan::age`] at which it was made.
    pub age: Duration,
    #[serde(rename = "standing")]
    pub membership: Membership,
    /// There is one for each claim.
    pub leases: Vec<Lease>,
}

/// A share on the wire, where none may pass the whole.
pub mod parts {
    use super::*;

    pub fn serialize<S: Serializer>(share: &Share, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(Share::WHOLE.min(*share).parts())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Share, D::Error> {
        let share = Share::of_parts(u64::deserialize(deserializer)?);
        if share <= Share::WHOLE { Ok(share) } else { Err(D::Error::custom("a share is more than the whole")) }
    }
}
