//! Recognises a packet that `tcpdump -i any` saw again on a stacked device, such as a bridge above its port.

use std::{hash::BuildHasher, time::Duration};

use rustc_hash::FxBuildHasher;

use super::link::CaptureDevice;

/// A packet climbs the stack in microseconds, so only those of other CPUs come between its copies.
const REMEMBERED: usize = 32;
const SOON: Duration = Duration::from_millis(10);
/// A port, its bond, two VLANs, a bridge and a macvlan.
const MAX_STACK: usize = 6;

#[derive(Clone, Copy, Default)]
struct Sighting {
    digest: u64,
    time: Duration,
    /// The indexes of the devices that have shown it. No device has index zero.
    devices: [u32; MAX_STACK],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    First,
    OnAnotherDevice,
    /// The same bytes came just before, and the capture does not say on which device.
    Perhaps,
}

#[derive(Default)]
pub struct Copies {
    recent: [Sighting; REMEMBERED],
    next: usize,
}

impl Copies {
    /// `bytes` are the start of the packet, without any link header.
    pub fn see(&mut self, device: CaptureDevice, time: Duration, bytes: &[u8]) -> Seen {
        let index = match device {
            CaptureDevice::Only => return Seen::First,
            CaptureDevice::Index(index) => Some(index),
            CaptureDevice::Unknown => None,
        };
        let digest = FxBuildHasher.hash_one(bytes);
        let mut same = self.recent.iter_mut().filter(|seen| seen.digest == digest && time.abs_diff(seen.time) < SOON);
        let mut seen = Seen::First;
        if let Some(index) = index {
            // A flood may repeat the same bytes, and each of its packets is new to the lowest device.
            let earlier = same.find(|seen| !seen.devices.contains(&index));
            if let Some(free) = earlier.and_then(|seen| seen.devices.iter_mut().find(|device| **device == 0)) {
                *free = index;
                return Seen::OnAnotherDevice;
            }
        } else if same.next().is_some() {
            seen = Seen::Perhaps;
        }
        let mut devices = [0; MAX_STACK];
        devices[0] = index.unwrap_or(0);
        self.recent[self.next] = Sighting { digest, time, devices };
        self.next = (self.next + 1) % REMEMBERED;
        seen
    }
}
