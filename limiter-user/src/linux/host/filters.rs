//! The filters of a `clsact` qdisc.

use std::io;

use anyhow::{Context, Result};
use netlink_packet_route::{
    RouteNetlinkMessage,
    tc::{TcAttribute, TcHandle, TcMessage},
};

use super::netlink::{Extent, ask, attribute, nested};

/// The redirections come last, since a packet that returns from an ifb device meets no filter.
const REDIRECTION: u16 = 0xfff0;

fn side(interface: u32, egress: bool) -> TcMessage {
    let mut message = TcMessage::with_index(interface.cast_signed());
    let minor = if egress { TcHandle::MIN_EGRESS } else { TcHandle::MIN_INGRESS };
    message.header.parent = TcHandle { minor, ..TcHandle::CLSACT };
    message
}

/// Gives the priority and the handle of each filter on one side of an interface.
fn all(interface: u32, egress: bool) -> Result<Vec<(u16, u32)>> {
    let mut found = Vec::new();
    let answered = ask(RouteNetlinkMessage::GetTrafficFilter(side(interface, egress)), Extent::All, |answer| {
        if let RouteNetlinkMessage::NewTrafficFilter(TcMessage { header, .. }) = answer {
            found.push(((header.info >> 16) as u16, header.handle.into()));
        }
    });
    answered.map(|()| found).context("cannot list the traffic-control filters")
}

pub fn exists(interface: u32, egress: bool, priority: u16, handle: u32) -> Result<bool> {
    Ok(all(interface, egress)?.contains(&(priority, handle)))
}

fn clsact(interface: u32) -> TcMessage {
    let mut message = TcMessage::with_index(interface.cast_signed());
    (message.header.parent, message.header.handle) = (TcHandle::CLSACT, TcHandle { minor: 0, ..TcHandle::CLSACT });
    message.attributes.push(TcAttribute::Kind("clsact".into()));
    message
}

/// The filter that sends an interface's incoming packets with one tag to an ifb device.
#[derive(Clone, Copy, Debug)]
pub struct Redirection {
    pub interface: u32,
    pub device: u32,
}

impl Redirection {
    /// Gives the tag for a device, which a packet carries as its queue. No driver has a queue with such a number.
    pub fn tag(device: u32) -> u16 {
        0x8000 + (device % 0x7fff) as u16
    }

    fn message(self) -> TcMessage {
        let mut message = side(self.interface, false);
        message.header.handle = self.device.into();
        message.header.info = u32::from(REDIRECTION) << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
        message.attributes.push(TcAttribute::Kind("bpf".into()));
        message
    }

    pub fn exists(self) -> Result<bool> {
        exists(self.interface, false, REDIRECTION, self.device)
    }

    /// It is a classic BPF filter with a mirred action. On Linux 6.1, ifb drops what `bpf_redirect` gives it.
    pub fn add(self) -> io::Result<()> {
        // The numbers are those of `pkt_cls.h` and `tc_mirred.h`.
        const OPTIONS: u16 = 2;
        const BPF_ACT: u16 = 1;
        const BPF_OPS_LEN: u16 = 4;
        const BPF_OPS: u16 = 5;
        const ACT_KIND: u16 = 1;
        const MIRRED_PARMS: u16 = 2;
        const STOLEN: u32 = 4;
        const EGRESS_REDIRECT: u32 = 1;
        let instruction = |code: u32, skip_if_false: u32, value: u32| [code | skip_if_false << 24, value];
        let program = [
            instruction(libc::BPF_LD | libc::BPF_ABS, 0, (libc::SKF_AD_OFF + libc::SKF_AD_QUEUE).cast_unsigned()),
            instruction(libc::BPF_JMP | libc::BPF_JEQ, 1, Self::tag(self.device).into()),
            instruction(libc::BPF_RET, 0, u32::MAX),
            instruction(libc::BPF_RET, 0, 0),
        ];
        let mirred = attribute(MIRRED_PARMS, &[0, 0, STOLEN, 0, 0, EGRESS_REDIRECT, self.device]);
        let action = nested(1, &[attribute(ACT_KIND, b"mirred\0"), nested(OPTIONS, &[mirred])]);
        let options =
            [attribute(BPF_OPS_LEN, &[program.len() as u16]), attribute(BPF_OPS, &program), nested(BPF_ACT, &[action])];
        let mut message = self.message();
        message.attributes.push(TcAttribute::Other(nested(OPTIONS, &options)));
        // It may have one already. If it could not get one, the next step says so.
        _ = ask(RouteNetlinkMessage::NewQueueDiscipline(clsact(self.interface)), Extent::Create, drop);
        ask(RouteNetlinkMessage::NewTrafficFilter(message), Extent::Create, drop)
    }

    /// Removes it if it is there, and with it a `clsact` qdisc that has no other filter.
    pub fn remove(self) -> Result<()> {
        if !self.exists()? {
            return Ok(());
        }
        ask(RouteNetlinkMessage::DelTrafficFilter(self.message()), Extent::None, drop)?;
        if all(self.interface, false)?.is_empty() && all(self.interface, true)?.is_empty() {
            // This fails on an `ingress` qdisc, which is someone else's.
            _ = ask(RouteNetlinkMessage::DelQueueDiscipline(clsact(self.interface)), Extent::None, drop);
        }
        Ok(())
    }
}
