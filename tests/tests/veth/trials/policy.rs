//! A configuration whose rules under test stay the same, while all around them changes in every way that it can.

use anyhow::Result;
use fastrand::Rng;
use limiter_tests::instance::{CONFIG, Instance};

use super::load::{ALLOWANCE, BAN_AFTER, HASTY_BURST, STEADY_RATE};
use crate::lab::{config, rule, spoofed};

#[derive(Clone, Copy, Debug)]
enum Change {
    /// Goes to the spare bank.
    Rate,
    /// These need a new program.
    Algorithm,
    List,
    /// These outgrow the state, or resize the tables.
    Rules,
    Memory,
}

pub struct Policy {
    /// The daily rate of the rule `saved`.
    pub saved: u64,
    windows: bool,
    list: bool,
    fillers: u32,
    mebibytes: u32,
    /// Every kind of change is dealt once before any is dealt again.
    deck: Vec<Change>,
}

impl Policy {
    pub fn new(limiter: &Instance) -> Result<Self> {
        // Too long to join the entries in the policy's own banks.
        limiter
            .write("feed.txt", &(0..9000).map(|n| format!("{}\n", spoofed(3_000_000 + 2 * n))).collect::<String>())?;
        let policy = Self { saved: 1, windows: false, list: false, fillers: 0, mebibytes: 64, deck: Vec::new() };
        policy.write(limiter).map(|()| policy)
    }

    /// Changes one thing.
    pub fn vary(&mut self, random: &mut Rng) {
        if self.deck.is_empty() {
            self.deck = vec![Change::Rate, Change::Algorithm, Change::List, Change::Rules, Change::Memory];
            random.shuffle(&mut self.deck);
        }
        match self.deck.pop().expect("just dealt") {
            Change::Rate => self.saved += 1,
            Change::Algorithm => self.windows ^= true,
            Change::List => self.list ^= true,
            Change::Rules => self.fillers = if self.fillers == 0 { random.u32(1..40) } else { 0 },
            Change::Memory => self.mebibytes = if self.mebibytes == 64 { 16 << random.u32(0..2) } else { 64 },
        }
    }

    pub fn write(&self, limiter: &Instance) -> Result<()> {
        let own =
            |name, from, rate: &str, more: &str| format!("{}from = '{from}'\n{more}\n", rule(name, "udp/9000", rate));
        let algorithm = if self.windows { "algorithm = 'sliding-window'\ncells = 20\n" } else { "" };
        let mut text = [
            format!("memory = '{}MiB'\n", self.mebibytes),
            if self.list { "block_files = 'feed.txt'\n" } else { "" }.into(),
            own("polite", "198.51.100.1", "1M/s", ""),
            own("steady", "198.51.100.2", &format!("{STEADY_RATE}/s"), ""),
            own("hasty", "10.0.0.0/8", "1/10s", &format!("burst = {HASTY_BURST}")),
            own("spent", "198.51.100.3", "1/30day", ""),
            own("bucket", "198.18.0.0/16", "1/day", &format!("burst = {ALLOWANCE}")),
            own("window", "198.19.0.0/16", &format!("{ALLOWANCE}/day"), "algorithm = 'sliding-window'"),
            own(
                "strict",
                "203.0.113.0/24",
                "1/day",
                &format!("ban = {{ after = {BAN_AFTER}, within = '1h', for = '1day' }}"),
            ),
            own("crowd", "100.64.0.0/11", "10/s", "ban = { after = 5, within = '1s', for = '1s', max = '2s' }"),
            rule("saved", "tcp/1000", &format!("{}/day", self.saved)) + "per = 'total'\nshed = 'random'\n",
            rule("varied", "tcp/1001", "1k/s") + "per = 'total'\nshed = 'random'\n" + algorithm,
        ]
        .concat();
        text.extend((1..=self.fillers).map(|port| rule(&format!("filler-{port}"), &format!("udp/{port}"), "1/day")));
        limiter.write(CONFIG, &config(&text))
    }
}
