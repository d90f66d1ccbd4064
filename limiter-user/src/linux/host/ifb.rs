//! An ifb device. Its qdisc holds incoming packets, and then they go on as if they had just arrived.

use std::io;

use anyhow::{Context, Result};
use netlink_packet_core::DefaultNla;
use netlink_packet_route::{
    RouteNetlinkMessage,
    link::{AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkMessage},
    tc::{TcAttribute, TcHandle, TcMessage},
};

use super::{
    Interface,
    netlink::{Extent, ask, attribute, nested},
};
use crate::{
    compile::queue::{PACKET_SIZE, Qdisc},
    types::{error::Hinted, units::Unit},
};

/// The most packets that fq holds for one rule.
const FQ_LIMIT: u32 = 1 << 16;

// The numbers are those of `rtnetlink.h` and `pkt_sched.h`.
const OPTIONS: u16 = 2;
const STAB: u16 = 8;
const STAB_BASE: u16 = 1;
const TBF_PARMS: u16 = 1;
const TBF_RATE64: u16 = 4;
const TBF_BURST: u16 = 6;
const FQ_PLIMIT: u16 = 1;
const FQ_FLOW_PLIMIT: u16 = 2;
const FQ_ORPHAN_MASK: u16 = 10;
const LINKLAYER_ETHERNET: u32 = 1;

/// Makes the device, or completes one of that name, and gives its index. That is `index`, unless this is zero.
pub fn create(name: &str, index: u32, qdisc: Qdisc) -> Result<u32> {
    let mut link = link(index, LinkAttribute::IfName(name.into()));
    link.attributes.push(LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Ifb)]));
    ask(RouteNetlinkMessage::NewLink(link), Extent::Create, drop)
        .map_err(|error| lacking(error, libc::EOPNOTSUPP, "ifb device", "ifb"))?;
    let index = Interface::by_name(name)?.context("its device has gone")?.index;
    add_qdisc(index, qdisc).and_then(|()| set_up(index)).map(|()| index).inspect_err(|_| _ = delete(index))
}

pub fn delete(index: u32) -> Result<()> {
    let mut link = LinkMessage::default();
    link.header.index = index;
    ask(RouteNetlinkMessage::DelLink(link), Extent::None, drop).context("cannot delete an ifb device")
}

fn link(index: u32, attribute: LinkAttribute) -> LinkMessage {
    let mut link = LinkMessage::default();
    (link.header.index, link.attributes) = (index, vec![attribute]);
    link
}

fn set_up(index: u32) -> Result<()> {
    // With an IPv6 address it would send packets of its own into the queue. A kernel without IPv6 refuses this.
    let silent = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
    _ = ask(RouteNetlinkMessage::SetLink(link(index, LinkAttribute::AfSpecUnspec(vec![silent]))), Extent::None, drop);
    let mut up = link(index, LinkAttribute::IfAlias("a queue of limiter".into()));
    (up.header.flags, up.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
    Ok(ask(RouteNetlinkMessage::SetLink(up), Extent::None, drop)?)
}

fn add_qdisc(index: u32, qdisc: Qdisc) -> Result<()> {
    let add = |kind: &str, parent, major, attributes: &[DefaultNla]| {
        let mut message = TcMessage::with_index(index.cast_signed());
        (message.header.parent, message.header.handle) = (parent, TcHandle { major, minor: 0 });
        message.attributes.push(TcAttribute::Kind(kind.into()));
        message.attributes.extend(attributes.iter().cloned().map(TcAttribute::Other));
        ask(RouteNetlinkMessage::NewQueueDiscipline(message), Extent::Create, drop)
            .map_err(|error| lacking(error, libc::ENOENT, &format!("{kind} qdisc"), &format!("sch_{kind}")))
    };
    let Qdisc::Shaped { unit, rate, burst, limit } = qdisc else {
        // Flows that share one of fq's would hold each other up.
        let limits = [(FQ_PLIMIT, FQ_LIMIT), (FQ_FLOW_PLIMIT, FQ_LIMIT), (FQ_ORPHAN_MASK, FQ_LIMIT - 1)];
        return add(
            "fq",
            TcHandle::ROOT,
            1,
            &[nested(OPTIONS, &limits.map(|(kind, value)| attribute(kind, &[value])))],
        );
    };
    let least = if unit == Unit::Bytes { 0 } else { u32::from(PACKET_SIZE) };
    // These are `tc_tbf_qopt`, with no peak rate, and `tc_sizespec`, which takes off the Ethernet header.
    let terms = [LINKLAYER_ETHERNET << 8, least << 16, rate.min(u32::MAX.into()) as u32, 0, 0, 0, limit, 0, 0];
    let sizes = attribute(STAB_BASE, &[0, -libc::ETH_HLEN, 0, 0, 0, 0]);
    let options = [attribute(TBF_PARMS, &terms), attribute(TBF_RATE64, &[rate]), attribute(TBF_BURST, &[burst])];
    add("tbf", TcHandle::ROOT, 1, &[nested(OPTIONS, &options), nested(STAB, &[sizes])])?;
    if unit != Unit::Bytes {
        add("pfifo", TcHandle { major: 1, minor: 1 }, 2, &[attribute(OPTIONS, &[limit])])?;
    }
    Ok(())
}

/// The kernel answers with `code` if it lacks the module.
fn lacking(error: io::Error, code: i32, what: &str, module: &str) -> anyhow::Error {
    if error.raw_os_error() != Some(code) {
        return anyhow::Error::from(error).context(format!("cannot make its {what}"));
    }
    let hinted = Hinted::new(format!("this kernel has no {what}")).fix(format!("install and load the module {module}"));
    if module == "sch_fq" { hinted.fix("per = \"total\", with no warmup, needs only tbf") } else { hinted }.into()
}
