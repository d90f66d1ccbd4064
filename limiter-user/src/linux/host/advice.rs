//! What stands between an interface and native XDP, and the command that fixes it. Drivers refuse with a bare error
//! number, so their conditions are repeated here, as of Linux 6.12.

use serde::Serialize;

use super::{
    Framing, Interface, Mode,
    device::{Device, Queues},
    drivers::Driver,
};
use crate::types::error::Hinted;

/// The most that fits in one page beside XDP's headroom.
const ONE_PAGE_MTU: u32 = 3498;
const GVE_MTU: u32 = 2032;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Ok,
    /// limiter runs, but perhaps only in generic mode or without some feature.
    Warning,
    Failure,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Severity,
    pub message: String,
    pub fix: Option<String>,
    /// It depends on something that cannot be seen from here, so it is worth telling even at [`Severity::Ok`].
    #[serde(skip)]
    pub unverified: bool,
}

impl Finding {
    pub fn ok(check: &'static str, message: impl Into<String>) -> Self {
        Self { check, level: Severity::Ok, message: message.into(), fix: None, unverified: false }
    }

    pub fn note(check: &'static str, message: impl Into<String>) -> Self {
        Self { unverified: true, ..Self::ok(check, message) }
    }

    pub fn warning(check: &'static str, message: impl Into<String>, fix: impl Into<Option<String>>) -> Self {
        Self { level: Severity::Warning, fix: fix.into(), ..Self::ok(check, message) }
    }

    pub fn failure(check: &'static str, message: impl Into<String>, fix: impl Into<Option<String>>) -> Self {
        Self { level: Severity::Failure, ..Self::warning(check, message, fix) }
    }

    pub fn hinted(&self) -> Hinted {
        self.fix.iter().fold(Hinted::new(&self.message), Hinted::fix)
    }
}

/// Examines the driver, the MTU, the queues and the offloads.
pub fn examine(interface: &Interface, device: &Device) -> [Finding; 4] {
    [driver(interface, device), mtu(interface, device), queues(interface, device), offloads(interface, device)]
}

/// Describes the XDP program that is on an interface. `name_of` gives a program's name, if this process may ask for it.
pub fn program(interface: &Interface, name_of: impl Fn(u32) -> Option<String>) -> Option<(Finding, Option<String>)> {
    let (Interface { name, .. }, (mode, id)) = (interface, interface.program?);
    let called = name_of(id);
    let named = called.as_ref().map(|called| format!(", named {called}")).unwrap_or_default();
    let switch = if mode == Mode::Native { "xdpdrv" } else { "xdpgeneric" };
    let finding = Finding::failure(
        "program",
        format!("{name} already runs another XDP program (id {id}{named}), and a device takes only one"),
        format!(
            "stop what loaded it; for another instance of limiter, that is its `detach`\n   \
             or: ip link set dev {name} {switch} off\n   \
             or: limiter run {name} --mode tc   (slower)"
        ),
    );
    Some((finding, called))
}

fn driver(interface: &Interface, device: &Device) -> Finding {
    let (name, driver) = (&interface.name, device.driver.as_str());
    let generic = |message: String, fix| Finding::warning("driver", message, fix);
    match (interface.framing, interface.kind.as_deref()) {
        (Framing::Other(kind), _) => Finding::failure(
            "driver",
            format!("{name} has {kind} frames, which limiter cannot read"),
            "name the Ethernet device beneath it".to_owned(),
        ),
        (Framing::Bare, _) => generic("it has no Ethernet header, and so no native XDP".into(), None),
        (_, Some(kind @ "bridge")) => generic(
            format!("a {kind} has no native XDP"),
            Some(format!("name its ports instead; see `ip link show master {name}`")),
        ),
        (_, Some(kind @ ("vlan" | "macvlan" | "ipvlan"))) => generic(
            format!("a {kind} has no native XDP"),
            Some(format!("name the device beneath it instead; see `ip link show {name}`")),
        ),
        (_, Some("bond")) => Finding::ok("driver", "a bond has native XDP unless it is in tlb, alb or broadcast mode"),
        _ if let Some(Driver { resets, .. }) = Driver::named(driver) => {
            let format =
                if driver == "gve" { " in its GQI-QPL queue format alone (see `dmesg | grep gve`)" } else { "" };
            let resets = if resets { ", and resets when limiter attaches or detaches" } else { "" };
            Finding::ok("driver", format!("{driver} has native XDP{format}{resets}"))
        }
        _ if driver.is_empty() => generic("its driver has no native XDP".into(), None),
        _ => generic(format!("the {driver} driver is not known to have native XDP"), None),
    }
}

fn mtu(&Interface { ref name, mtu, .. }: &Interface, device: &Device) -> Finding {
    let driver = device.driver.as_str();
    let most = if driver == "gve" { GVE_MTU } else { ONE_PAGE_MTU };
    if mtu <= most || Driver::named(driver).is_none_or(|known| known.takes_any_mtu(device.kernel)) {
        return Finding::ok("mtu", mtu.to_string());
    }
    // The others each have a limit of their own, somewhat lower or higher.
    let (allows, safe) =
        if matches!(driver, "ena" | "gve") { ("allows", most) } else { ("may allow little over", 1500) };
    let message = format!("its MTU is {mtu}, and the {driver} driver {allows} {safe}");
    Finding::warning("mtu", message, format!("ip link set {name} mtu {safe}"))
}

fn queues(Interface { name, .. }: &Interface, device: &Device) -> Finding {
    let Some(Queues { used: [rx, tx, combined], most: [most_rx, most_tx, most_combined] }) = device.queues else {
        return Finding::ok("queues", "the driver does not say");
    };
    let (driver, used, most) = (device.driver.as_str(), combined + rx, most_combined.max(most_rx));
    let (half, setting) = match driver {
        "ena" if 2 * combined > most_combined => (most_combined / 2, format!("combined {}", most_combined / 2)),
        "gve" if rx != tx || 2 * tx > most_tx => {
            let half = (most_tx / 2).min(most_rx);
            (half, format!("rx {half} tx {half}"))
        }
        _ => return Finding::ok("queues", format!("{used} of {most} in use")),
    };
    let message = format!("it uses {used} of its {most} queues, and the {driver} driver needs half of them for XDP");
    Finding::warning("queues", message, (half > 0).then(|| format!("ethtool -L {name} {setting}")))
}

fn offloads(Interface { name, .. }: &Interface, device: &Device) -> Finding {
    // These turn theirs off by themselves when a program is attached, if they can.
    let yields = matches!(device.driver.as_str(), "virtio_net" | "bnxt_en");
    let mergers: Vec<_> = device.mergers.iter().filter(|offload| offload.fixed || !yields).collect();
    if mergers.is_empty() {
        return Finding::ok("offloads", "none is in the way");
    }
    let names: Vec<_> = mergers.iter().map(|offload| offload.name).collect();
    let message = format!("it merges packets before XDP could see them ({})", names.join(", "));
    if mergers.iter().any(|offload| offload.fixed) {
        let fix = format!("limiter run {name} --mode generic");
        return Finding::warning("offloads", message + ", and that cannot be turned off from here", fix);
    }
    Finding::warning("offloads", message, format!("ethtool -K {name} {} off", names.join(" off ")))
}

#[cfg(test)]
mod tests {
    use super::{super::device::Offload, *};

    fn fixes(driver: &str, mtu: u32, queues: Option<Queues>, mergers: &[(&'static str, bool)]) -> Vec<String> {
        let interface = Interface { name: "eth0".into(), mtu, ..Interface::default() };
        let mergers = mergers.iter().map(|&(name, fixed)| Offload { name, fixed }).collect();
        let device = Device { driver: driver.into(), kernel: [6, 8], queues, mergers, strippers: Vec::new() };
        let findings = examine(&interface, &device);
        findings.into_iter().filter_map(|finding| finding.fix).collect()
    }

    #[test]
    fn each_cloud_driver_gets_the_commands_that_it_needs() {
        let combined = |used| Some(Queues { used: [0, 0, used], most: [0, 0, 8] });
        assert_eq!(fixes("ena", 9001, combined(8), &[]), ["ip link set eth0 mtu 3498", "ethtool -L eth0 combined 4"]);
        assert_eq!(fixes("ena", 3498, combined(4), &[]), [""; 0]);
        assert_eq!(
            fixes("gve", 8896, Some(Queues { used: [4, 4, 0], most: [4, 4, 0] }), &[("lro", false)]),
            ["ip link set eth0 mtu 2032", "ethtool -L eth0 rx 2 tx 2", "ethtool -K eth0 lro off"]
        );
        assert_eq!(
            fixes("mlx5_core", 9000, combined(8), &[("lro", false), ("rx-gro-hw", false)]),
            ["ethtool -K eth0 lro off rx-gro-hw off"]
        );
        assert_eq!(fixes("virtio_net", 9000, None, &[("rx-gro-hw", false)]), [""; 0]);
        assert_eq!(fixes("virtio_net", 1500, None, &[("rx-gro-hw", true)]), ["limiter run eth0 --mode generic"]);
        assert_eq!(fixes("hv_netvsc", 1500, None, &[("lro", false)]), ["ethtool -K eth0 lro off"]);
    }

    #[test]
    fn a_jumbo_mtu_is_in_the_way_only_of_a_driver_that_takes_one_buffer_on_this_kernel() {
        for (driver, in_the_way) in [("nfp", true), ("ionic", true), ("atlantic", false), ("fsl_enetc", false)] {
            assert_eq!(fixes(driver, 9000, None, &[]) == ["ip link set eth0 mtu 1500"], in_the_way, "{driver}");
        }
    }
}
