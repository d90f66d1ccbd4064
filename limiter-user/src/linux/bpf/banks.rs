//! The two banks of the policy and its rules.

use std::{
    sync::atomic::{Ordering, fence},
    thread::{self, JoinHandle},
};

use anyhow::Result;
use aya::maps::MapData;
use limiter_ebpf::{
    abi::{
        policy::{Bank, Policy},
        rule::CompiledRule,
        verdict::RuleId,
    },
    base::word::Word,
};

use super::{
    maps::{self, Mapped},
    sys::await_packets,
};
use crate::{compile::Compiled, types::random};

const RULE_WORDS: usize = size_of::<CompiledRule>() / size_of::<Word>();

pub struct Banks {
    pub policy: MapData,
    pub rules: MapData,
    /// The room in each bank.
    words: u32,
    rule_count: usize,
    active: Bank,
    /// What a flip will put in force.
    staged: Policy,
    /// Ends when no packet is left in the other bank.
    draining: Option<JoinHandle<()>>,
}

impl Banks {
    /// Banks with room for `compiled` to grow, in which it is active.
    pub fn new(compiled: &Compiled) -> Result<Self> {
        let length = compiled.policy.words.len() as u32;
        let words = match compiled.bank {
            Bank::FIRST => length + length / 4,
            second => second.start - Bank::FIRST.start,
        };
        let rule_count = (compiled.rules.len() + 32).next_power_of_two();
        let banks = Self {
            policy: maps::direct::<u64>("limiter_policy", (Bank::FIRST.start + 2 * words) as usize)?,
            rules: maps::direct::<CompiledRule>("limiter_rules", 2 * rule_count)?,
            words,
            rule_count,
            active: compiled.bank,
            staged: policy_of(compiled),
            draining: None,
        };
        banks.write(compiled)?;
        Mapped::<Word>::new(&banks.policy)?[0].set(banks.staged.0);
        Ok(banks)
    }

    pub fn spare(&self) -> Bank {
        if self.active == Bank::FIRST { Bank { number: 1, start: Bank::FIRST.start + self.words } } else { Bank::FIRST }
    }

    pub fn has_words_for(&self, compiled: &Compiled) -> bool {
        compiled.policy.words.len() <= self.words as usize
    }

    /// Writes `compiled` into the spare bank, if it was compiled for that and fits. No packet sees it yet.
    pub fn stage(&mut self, compiled: &Compiled) -> Result<bool> {
        if compiled.bank != self.spare() || !self.has_words_for(compiled) || compiled.rules.len() > self.rule_count {
            return Ok(false);
        }
        self.staged = policy_of(compiled);
        self.write(compiled).map(|()| true)
    }

    fn write(&self, compiled: &Compiled) -> Result<()> {
        let fill = |to: &[Word], from: &[u64]| to.iter().zip(from).for_each(|(word, &value)| word.set(value));
        fill(&Mapped::new(&self.policy)?[compiled.bank.start as usize..], &compiled.policy.words);
        let rules = Mapped::new(&self.rules)?;
        for (number, rule) in (0..).zip(&compiled.rules) {
            fill(
                &rules[RuleId::new(number, compiled.bank.number).0 as usize * RULE_WORDS..],
                bytemuck::cast_slice(bytemuck::bytes_of(rule)),
            );
        }
        Ok(())
    }

    /// Turns every packet to the staged bank.
    pub fn flip(&mut self) -> Result<()> {
        let policy = Mapped::<Word>::new(&self.policy)?;
        self.active = self.spare();
        fence(Ordering::SeqCst);
        policy[0].set(self.staged.0);
        self.draining = thread::Builder::new().spawn(await_packets).inspect_err(|_| await_packets()).ok();
        Ok(())
    }

    /// Waits until no packet is judged by the policy before this one, so that its bank and its tables are free.
    pub fn drain(&mut self) {
        _ = self.draining.take().map(JoinHandle::join);
    }
}

fn policy_of(compiled: &Compiled) -> Policy {
    Policy::new(compiled.bank, random::secret()[0] as u32).migrating(compiled.is_migrating())
}

/// The word of a policy's map that says what is in force.
pub struct InForce(Mapped<Word>);

impl InForce {
    pub fn new(policy: &MapData) -> Result<Self> {
        Mapped::new(policy).map(Self)
    }

    pub fn policy(&self) -> Policy {
        Policy(self.0[0].get())
    }

    pub fn bank(&self) -> u32 {
        (self.policy().start() != Bank::FIRST.start).into()
    }

    /// If packets are still moving their keys, it has `finish` move the rest, and then lets them stop.
    pub fn finish_migration(&self, finish: impl FnOnce()) {
        if self.policy().is_migrating() {
            await_packets();
            finish();
            fence(Ordering::SeqCst);
            self.0[0].set(self.policy().migrating(false).0);
        }
    }
}
