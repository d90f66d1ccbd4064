//! The caps, over a set of sockets that stands in for the kernel's.

use std::{cell::RefCell, collections::HashSet};

use crate::{
    compile::{self, Target},
    config::Config,
};
use limiter_ebpf::{
    algorithms::bulkhead::{Connection, Place, Socket, Sockets},
    base::{time::Nanos, word::CacheLine},
    collections::table::Memory,
    net::address::{Family, SourceKind},
};

use crate::testing::source;

struct Host {
    memory: Vec<CacheLine>,
    open: RefCell<HashSet<[u64; 5]>>,
}

impl Memory for &Host {
    fn line(&self, index: u32) -> Option<&CacheLine> {
        self.memory.get(index as usize)
    }
}

impl Sockets for &Host {
    fn socket(&self, place: &CacheLine) -> Socket {
        let tuple = std::array::from_fn(|word| place.0[word].get());
        if self.open.borrow().contains(&tuple) { Socket::Open } else { Socket::Listener }
    }

    fn repeat(&self, count: u32, turn: impl FnMut(u32) -> Option<()>) {
        (0..count).try_for_each(turn);
    }
}

#[test]
fn a_connection_is_admitted_just_when_the_kernel_holds_fewer_than_the_caps() {
    for (seed, (total, per_source)) in (0..).zip([(1, 1), (20, 3), (100, 100), (300, 20), (0, 2), (50, 0)]) {
        let cap = |key, cap| if cap == 0 { String::new() } else { format!("{key} = {cap}\n") };
        let caps = cap("max_connections", total) + &cap("max_connections_per_source", per_source);
        let config = Config::parse(&format!("[service]\nname = 'a'\nmatch = 'tcp/80'\n{caps}")).unwrap();
        let compiled = compile::alone(&config, &Target::default()).unwrap();
        let bulkhead = compiled.rules[0].service.bulkhead;
        let host = Host {
            memory: (0..compiled.layout.lines).map(|_| CacheLine::default()).collect(),
            open: RefCell::default(),
        };

        let (mut random, mut open, mut refused) = (fastrand::Rng::with_seed(seed), Vec::<(u32, Connection)>::new(), 0);
        for step in 1..20_000 {
            if !open.is_empty() && random.u32(..3) == 0 {
                host.open.borrow_mut().remove(&open.swap_remove(random.usize(..open.len())).1.0);
                continue;
            }
            // Few ports, so that new connections often reuse those of old ones.
            let (client, port) = (random.u32(..25), random.u16(..40));
            let connection = Connection::new(Family::V4, source(client).into(), source(99).into(), [port, 80]);
            if open.contains(&(client, connection)) {
                continue;
            }
            let own = open.iter().filter(|(other, _)| *other == client).count();
            let expected = (total == 0 || open.len() < total) && (per_source == 0 || own < per_source);
            let fingerprint = bulkhead.fingerprint(SourceKind::V4, source(client).into(), &connection);
            let now = Nanos(step * 10 * Nanos::MILLISECOND);
            // Some arrive with a SYN that was let in earlier, while there was room.
            if random.bool() {
                assert_eq!(
                    bulkhead.check(&host, fingerprint, now).admit(None, Place(0)),
                    Some(expected),
                    "the SYN at step {step} under {caps}"
                );
            }
            host.open.borrow_mut().insert(connection.0);
            assert_eq!(
                bulkhead.check(&host, fingerprint, now).admit(Some(&connection), Place(0)),
                Some(expected),
                "step {step} under {caps}"
            );
            if expected {
                assert_eq!(
                    bulkhead.check(&host, fingerprint, now).admit(Some(&connection), Place(0)),
                    Some(true),
                    "its last segment again"
                );
                open.push((client, connection));
            } else {
                host.open.borrow_mut().remove(&connection.0);
                refused += 1;
            }
        }
        assert!(refused > 1000, "{refused} refused under {caps}");
    }
}
