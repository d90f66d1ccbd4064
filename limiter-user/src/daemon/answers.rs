//! Whether what XDP sends back reaches its clients. A cookie that is lost would keep a client out, so then none is
//! sent.

use std::time::{Duration, Instant};

use anyhow::Result;
use limiter_ebpf::abi::{features::Features, verdict::Reason};

use crate::linux::{
    bpf::Datapath,
    host::{Interface, Mode, advice::Severity, answers, device::Device},
};

/// Once a veth has been seen to lose answers, cookies are left to the kernel for this long.
const RETRY: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct AnswerMonitor {
    /// What has been logged of the devices that would lose answers.
    warnings: Vec<String>,
    is_set_to_lose: bool,
    /// The veths whose other ends are out of sight, and the challenges and their failed sends at the last look.
    unverified: Vec<u32>,
    counted: Option<[u64; 2]>,
    seen_to_lose: Option<Instant>,
}

impl AnswerMonitor {
    /// Logs, once, each setting of a device that would lose the answers which the policy in force sends.
    pub fn examine(&mut self, kernel: &mut impl Datapath) -> Result<()> {
        let all =
            if kernel.has(Features::RESET) || kernel.has(Features::CHALLENGE) { Interface::all()? } else { Vec::new() };
        let native = kernel.attachments().into_iter().filter(|link| link.mode == Mode::Native);
        let findings = native.filter_map(|link| {
            let interface = all.iter().find(|interface| interface.index == link.index)?;
            Some((link.index, answers::examine(interface, &Device::read(&interface.name), &all, link.mode)))
        });
        let told: Vec<_> =
            findings.filter(|(_, finding)| finding.level != Severity::Ok || finding.unverified).collect();
        self.is_set_to_lose = told.iter().any(|(_, finding)| !finding.unverified);
        self.unverified = told.iter().filter(|(_, finding)| finding.unverified).map(|&(index, _)| index).collect();
        let texts = told.into_iter().map(|(_, finding)| finding.hinted().to_string());
        let before = std::mem::replace(&mut self.warnings, texts.collect());
        self.warnings.iter().filter(|text| !before.contains(text)).for_each(|text| log::warn!("{text}"));
        self.tick(kernel)
    }

    /// Runs once a second. A veth counts an answer that its peer cannot take as a packet that it failed to send.
    pub fn tick(&mut self, kernel: &impl Datapath) -> Result<()> {
        if kernel.has(Features::CHALLENGE) && !self.unverified.is_empty() {
            let challenges = kernel.totals()?.reason(Reason::Challenged).packets;
            let failed = self.unverified.iter().map(|&index| Interface::failed_sends(index)).sum();
            if let Some([earlier, earlier_failed]) = self.counted.replace([challenges, failed])
                && challenges > earlier
                && failed.saturating_sub(earlier_failed) * 10 >= (challenges - earlier) * 9
                && self.seen_to_lose.is_none_or(|seen| seen.elapsed() >= RETRY)
            {
                log::warn!(
                    "answers from XDP do not reach their clients, so SYN cookies are left to the kernel for an hour"
                );
                self.seen_to_lose = Some(Instant::now());
            }
        }
        let are_lost = self.is_set_to_lose || self.seen_to_lose.is_some_and(|seen| seen.elapsed() < RETRY);
        kernel.tracker().answers_are_lost.set(are_lost.into());
        Ok(())
    }
}
