//! What a host keeps of its fleet on disk, to start from when the store is away.

use std::path::Path;

use anyhow::Result;
use limiter_ebpf::algorithms::share::Share;
use serde::{Deserialize, Serialize};

use super::{
    Label, RulesVersion,
    lease::Membership,
    replica::{Author, DenyTarget, Record, Replica},
};
use crate::{files::journal::Journal, types::random};

/// Who a host is in its fleet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    /// The id is drawn at random, since machines may share a name.
    pub id: String,
    pub host: Label,
    #[serde(rename = "standing")]
    pub membership: Option<Membership>,
    /// It has told the others that it is gone, so they do not wait for it.
    pub left: bool,
}

impl Identity {
    pub fn draw_id() -> String {
        format!("{:016x}", random::secret()[0])
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CacheRecord {
    Identity(Identity),
    Rules(RulesVersion),
    Record(Record),
    Pending {
        target: DenyTarget,
        lifted: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        author: Option<Author>,
    },
}

#[derive(Debug)]
pub struct LocalCache {
    pub identity: Identity,
    /// The published rules that are in force.
    pub rules_version: Option<RulesVersion>,
    pub replica: Replica,
    pub store: Journal<CacheRecord>,
}

impl LocalCache {
    pub fn open(instance: &Path, fleet: &str, host: Label) -> Result<Self> {
        let (mut known, mut rules_version, mut replica) = (None, None, Replica::default());
        let store = Journal::open(&instance.join(format!("fleet-{fleet}")), |line| match line {
            CacheRecord::Identity(identity) => known = Some(identity),
            CacheRecord::Rules(rules) => rules_version = Some(rules),
            CacheRecord::Record(record) => replica.restore(record),
            CacheRecord::Pending { target, lifted, author } => replica.note((target, author), lifted),
        })?;
        // A disk that was cloned for a host of another name is no member yet.
        let membership = known.as_ref().and_then(|known| known.membership);
        let fresh = Identity { id: Identity::draw_id(), host, membership, left: true };
        Ok(Self {
            identity: known.filter(|known| known.host == fresh.host).unwrap_or(fresh),
            rules_version,
            replica,
            store,
        })
    }

    /// A host that has never reached the store knows of no other.
    pub fn part(&self) -> Share {
        self.identity.membership.map_or(Share::WHOLE, |membership| membership.part)
    }

    pub fn hosts(&self) -> u16 {
        self.identity.membership.map_or(1, |membership| membership.hosts)
    }

    pub fn identify(&mut self, identity: Identity) -> Result<()> {
        if identity == self.identity {
            return Ok(());
        }
        self.identity = identity;
        self.store.append(&[CacheRecord::Identity(self.identity.clone())])
    }

    /// Syncs the file, and rewrites it if it is mostly out of date.
    pub fn tick(&mut self) -> Result<()> {
        if !self.store.wants_rewrite() {
            return self.store.sync();
        }
        let head = [CacheRecord::Identity(self.identity.clone())]
            .into_iter()
            .chain(self.rules_version.clone().map(CacheRecord::Rules));
        let pending = self.replica.pending().map(|((target, author), lifted)| CacheRecord::Pending {
            target: *target,
            lifted,
            author: author.clone(),
        });
        self.store.rewrite(head.chain(self.replica.records().cloned().map(CacheRecord::Record)).chain(pending))
    }
}
