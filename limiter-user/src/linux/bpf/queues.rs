//! The queues of the rules that delay: an ifb device for each, and a filter on each interface that leads to it.
//!
//! They are the kernel's, and so go on without the daemon. A device is named for its instance, its rule and its qdisc,
//! so a change makes a new one, and the old one stays until its packets have left.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use crate::{
    compile::{Compiled, queue::Qdisc},
    config::MAX_DELAY,
    linux::host::{Interface, filters::Redirection, ifb},
    types::text::quoted,
};

#[derive(Clone, Debug, PartialEq, Eq)]
struct Device {
    name: String,
    index: u32,
    qdisc: Qdisc,
}

/// The queues of one policy. Until it is in force, to drop it deletes those that are new.
#[derive(Debug, Default)]
pub struct Wanted {
    devices: Vec<Device>,
    interfaces: Vec<u32>,
    new: Vec<u32>,
}

impl Wanted {
    fn redirections(&self) -> impl Iterator<Item = Redirection> {
        let from = |&interface| self.devices.iter().map(move |device| Redirection { interface, device: device.index });
        self.interfaces.iter().flat_map(from)
    }
}

impl Drop for Wanted {
    fn drop(&mut self) {
        for &device in &self.new {
            self.interfaces.iter().for_each(|&interface| _ = Redirection { interface, device }.remove());
            _ = ifb::delete(device);
        }
    }
}

pub struct Queues {
    prefix: String,
    in_force: Wanted,
    /// When the queues that an earlier policy or daemon has left are empty.
    sweep_at: Option<Instant>,
}

impl Queues {
    pub fn new(pins: &Path) -> Self {
        let prefix = format!("lim{:06x}", crc32fast::hash(pins.as_os_str().as_encoded_bytes()) >> 8);
        Self { prefix, in_force: Wanted::default(), sweep_at: Some(Instant::now() + MAX_DELAY) }
    }

    /// Makes the queues of a policy, and gives each rule its tag.
    pub fn prepare(&self, compiled: &mut Compiled) -> Result<Wanted> {
        let mut wanted =
            Wanted { devices: Vec::new(), interfaces: compiled.settings.hooked().collect(), new: Vec::new() };
        for queue in &compiled.queues {
            let digest = crc32fast::hash(format!("{} {:?}", queue.rule, queue.qdisc).as_bytes()) >> 8;
            let name = format!("{}{digest:06x}", self.prefix);
            let cannot = || format!("rule {} cannot delay packets", quoted(&queue.rule));
            let found = Interface::by_name(&name)?.map(|device| device.index);
            let index = match found.filter(|&index| self.in_force.devices.iter().any(|device| device.index == index)) {
                Some(index) => index,
                None => ifb::create(&name, 0, queue.qdisc).with_context(cannot)?,
            };
            wanted.new.extend(found.is_none().then_some(index));
            wanted.devices.push(Device { name, index, qdisc: queue.qdisc });
            for &interface in &wanted.interfaces {
                let needs = "its filter needs the modules cls_bpf and act_mirred";
                Redirection { interface, device: index }.add().context(needs).with_context(cannot)?;
            }
            compiled.rules[queue.number].delay.queue = Redirection::tag(index).into();
        }
        Ok(wanted)
    }

    pub fn commit(&mut self, mut wanted: Wanted) {
        wanted.new.clear();
        if !self.in_force.devices.is_empty() {
            self.sweep_at = Some(Instant::now() + MAX_DELAY + Duration::from_secs(1));
        }
        self.in_force = wanted;
    }

    /// Puts back what someone has removed, and removes what has gone out of use.
    pub fn tick(&mut self) -> Result<()> {
        let mut remade = Vec::new();
        for Device { name, index, qdisc } in &self.in_force.devices {
            if Interface::by_index(*index)?.is_none() {
                remade.push(ifb::create(name, *index, *qdisc)?);
            }
        }
        for filter in self.in_force.redirections() {
            if Interface::by_index(filter.interface)?.is_some()
                && (remade.contains(&filter.device) || !filter.exists()?)
            {
                filter.add().context("cannot restore the filter of a queue")?;
            }
        }
        self.sweep_at.take_if(|due| *due <= Instant::now()).map_or(Ok(()), |_| self.sweep())
    }

    /// Removes this instance's devices and filters, but for those that are in force.
    pub fn sweep(&self) -> Result<()> {
        let all = Interface::all()?;
        let is_ours = |found: &&Interface| found.kind.as_deref() == Some("ifb") && found.name.starts_with(&self.prefix);
        for &Interface { index: device, .. } in all.iter().filter(is_ours) {
            let is_used = self.in_force.devices.iter().any(|own| own.index == device);
            for interface in all.iter().map(|interface| interface.index) {
                if !(is_used && self.in_force.interfaces.contains(&interface)) {
                    Redirection { interface, device }.remove()?;
                }
            }
            if !is_used {
                ifb::delete(device)?;
            }
        }
        Ok(())
    }
}
