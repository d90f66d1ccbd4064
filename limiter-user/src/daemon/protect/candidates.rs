//! The signatures that the hosts of a fleet tell each other.

use serde::{Deserialize, Serialize};

use super::Protector;
use crate::{
    api::protocol::Candidate,
    fleet::{Label, encoding},
    protect::{Attack, Signature},
};

#[derive(Serialize, Deserialize)]
struct Shared {
    #[serde(flatten)]
    candidate: Candidate,
    signature: Signature,
}

impl Protector {
    /// Takes what the store holds, and gives what this host has to tell. A candidate only makes the finder decide
    /// sooner, on this host's own traffic and baseline, so the store need not be trusted.
    pub fn exchange_signatures(&mut self, own: &Label, stored: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let others =
            stored.iter().filter_map(encoding::decode::<Shared>).filter(|shared| shared.candidate.host != *own);
        (self.candidates, self.finder.candidates) = others.map(|shared| (shared.candidate, shared.signature)).unzip();
        let share = |attack: &Attack| {
            let report = attack.report(&self.host, None);
            let candidate = Candidate { host: own.clone(), summary: Label::new(&report.kind), rule: report.rule };
            encoding::encode(&Shared {
                candidate,
                signature: Signature { destinations: [].into(), ..attack.signature.clone() },
            })
        };
        self.finder.attacks().iter().map(share).collect()
    }
}
