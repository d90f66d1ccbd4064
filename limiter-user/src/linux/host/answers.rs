//! Whether an answer that XDP sends back, such as a reset, reaches its client.

use super::{Interface, Mode, advice::Finding, device::Device};

const CHECK: &str = "answers";

/// `all` are the host's interfaces. In generic mode the kernel keeps a stripped tag, and a veth delivers as usual.
pub fn examine(interface: &Interface, device: &Device, all: &[Interface], mode: Mode) -> Finding {
    let name = &interface.name;
    if mode != Mode::Native {
        return Finding::ok(CHECK, "resets reach their clients");
    }
    if device.driver == "veth" {
        // Its own flags do nothing, and the other end is usually out of sight in another namespace.
        let message = format!(
            "resets reach their clients only after `ethtool -K PEER gro on txvlan off` at the other end of {name}, or \
             with --mode generic"
        );
        return Finding::note(CHECK, message);
    }
    if device.strippers.is_empty() {
        return Finding::ok(CHECK, "resets reach their clients");
    }
    let fix = if device.strippers.iter().any(|offload| offload.fixed) {
        format!("limiter run {name} --mode generic")
    } else {
        device.strippers.iter().fold(format!("ethtool -K {name}"), |fix, offload| format!("{fix} {} off", offload.name))
    };
    match vlan_above(interface, all) {
        Some(Interface { name: vlan, .. }) => {
            let message =
                format!("{name} strips VLAN tags, so resets to clients on {vlan} leave untagged and are lost");
            Finding::warning(CHECK, message, fix)
        }
        None => Finding::ok(CHECK, format!("resets reach their clients; on a VLAN they would need `{fix}`")),
    }
}

/// Gives the first device that uses VLANs among those stacked on `interface`, at any height.
fn vlan_above<'a>(interface: &Interface, all: &'a [Interface]) -> Option<&'a Interface> {
    let mut above = all.iter().filter(|it| it.lower == Some(interface.index) || interface.controller == Some(it.index));
    above.find_map(|upper| if upper.uses_vlans { Some(upper) } else { vlan_above(upper, all) })
}

#[cfg(test)]
mod tests {
    use super::{super::device::Offload, *};

    #[test]
    fn stripped_tags_are_named_wherever_a_vlan_is_stacked_on_the_device() {
        let link = |name: &str, index| Interface { name: name.into(), index, ..Interface::default() };
        let port = Interface { controller: Some(3), ..link("eth0", 2) };
        let all = [port, link("bond0", 3), Interface { lower: Some(3), uses_vlans: true, ..link("bond0.7", 4) }];
        let fix = |fixed, all: &[Interface], mode| {
            let device = Device { strippers: vec![Offload { name: "rxvlan", fixed }], ..Device::default() };
            examine(&all[0], &device, all, mode).fix
        };
        assert_eq!(fix(false, &all, Mode::Native).unwrap(), "ethtool -K eth0 rxvlan off");
        assert_eq!(fix(true, &all, Mode::Native).unwrap(), "limiter run eth0 --mode generic");
        assert_eq!([fix(false, &all[..2], Mode::Native), fix(false, &all, Mode::Generic)], [None, None]);
    }
}
