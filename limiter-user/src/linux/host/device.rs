//! What ethtool would say of an interface: its driver, its queues and its offloads.

use std::os::{fd::AsRawFd, unix::net::UnixDatagram};

use super::requirements;

const GET_DRIVER: u32 = 0x03;
const GET_STRINGS: u32 = 0x1b;
const GET_FEATURES: u32 = 0x3a;
const GET_CHANNELS: u32 = 0x3c;
const FEATURE_NAMES: u32 = 4;
const NAME_BYTES: usize = 32;
/// Four times the longest answer, which is the names of Linux's 64 features.
const ANSWER_WORDS: usize = 2048;

/// The offloads that merge packets before XDP can see them, by the kernel's names and by ethtool's.
const MERGERS: [(&str, &str); 2] = [("rx-lro", "lro"), ("rx-gro-hw", "rx-gro-hw")];
/// These offloads take the VLAN tag out of a frame.
const STRIPPERS: [(&str, &str); 2] =
    [("rx-vlan-hw-parse", "rxvlan"), ("rx-vlan-stag-hw-parse", "rx-vlan-stag-hw-parse")];

/// Whatever the driver does not tell is left empty.
#[derive(Clone, Debug, Default)]
pub struct Device {
    pub driver: String,
    /// The version of Linux that the driver is part of.
    pub kernel: [u32; 2],
    pub queues: Option<Queues>,
    /// The offloads of each kind that are on.
    pub mergers: Vec<Offload>,
    pub strippers: Vec<Offload>,
}

/// Each is of receive queues, transmit queues and combined ones.
#[derive(Clone, Copy, Debug)]
pub struct Queues {
    pub used: [u32; 3],
    pub most: [u32; 3],
}

#[derive(Clone, Copy, Debug)]
pub struct Offload {
    pub name: &'static str,
    /// It cannot be turned off.
    pub fixed: bool,
}

impl Device {
    pub fn read(interface: &str) -> Self {
        let driver = ask(interface, &[GET_DRIVER]).map(|answer| text(&answer[1..9]));
        let queues = ask(interface, &[GET_CHANNELS])
            .map(|words| Queues { most: [words[1], words[2], words[4]], used: [words[5], words[6], words[8]] });
        let [mergers, strippers] = [MERGERS, STRIPPERS].map(|kind| active(interface, kind).unwrap_or_default());
        Self { driver: driver.unwrap_or_default(), kernel: requirements::kernel_version(), queues, mergers, strippers }
    }
}

fn active(interface: &str, offloads: [(&str, &'static str); 2]) -> Option<Vec<Offload>> {
    let names = ask(interface, &[GET_STRINGS, FEATURE_NAMES])?;
    let names: Vec<_> = names[3..].chunks(NAME_BYTES / 4).take(names[2] as usize).map(text).collect();
    let features = ask(interface, &[GET_FEATURES, names.len().div_ceil(32) as u32])?;
    let active = offloads.into_iter().filter_map(|(feature, name)| {
        let bit = names.iter().position(|known| known == feature)?;
        // For each 32 features: those that can be changed, are asked for, are on, and never change.
        let has = |word: usize| features[2 + bit / 32 * 4 + word] >> (bit % 32) & 1 != 0;
        has(2).then_some(Offload { name, fixed: !has(0) })
    });
    Some(active.collect())
}

fn text(words: &[u32]) -> String {
    let bytes: &[u8] = bytemuck::cast_slice(words);
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

fn ask(interface: &str, question: &[u32]) -> Option<Vec<u32>> {
    let mut answer = question.to_vec();
    answer.resize(ANSWER_WORDS, 0);
    // SAFETY: an `ifreq` is integers and raw pointers, for which zero is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *to = from as libc::c_char;
    }
    request.ifr_ifru.ifru_data = answer.as_mut_ptr().cast();
    let socket = UnixDatagram::unbound().ok()?;
    // SAFETY: the request and the buffer that it points to outlive the call, and no answer is longer than the buffer.
    (unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } == 0).then_some(answer)
}
