//! The block lists that Debian offers: xdp-filter, and an interval set of nftables.

use std::{fs, net::IpAddr, path::PathBuf};

use anyhow::{Context, Result};
use aya::{
    Ebpf, EbpfLoader,
    maps::{PerCpuHashMap, PerCpuValues},
    programs::{ProgramFd, Xdp},
};
use limiter_tests::{instance::Instance, namespace::Namespace, network::DEVICE, process::run};

use crate::prefixes;

/// The program that `xdp-filter load --features ipv4,ipv6` attaches.
const XDP_FILTER: &str = "xdpfilt_alw_ip";
/// The value that `xdp-filter ip --mode src` stores.
const BY_SOURCE: u64 = 1;

/// xdp-filter's program, loaded without its command, whose pins the whole machine shares.
pub struct XdpFilter(Ebpf);

impl XdpFilter {
    /// It has no prefixes, so it gets the first address of each. Its maps are enlarged from 10,000 entries as needed.
    pub fn load(count: u32, ipv6: bool, owner: &Instance) -> Result<Self> {
        let (pins, name) = (owner.pins().join("xdp-filter"), if ipv6 { "filter_ipv6" } else { "filter_ipv4" });
        fs::create_dir(&pins)?;
        let mut ebpf = EbpfLoader::new()
            .default_map_pin_directory(&pins)
            .map_max_entries(name, count)
            .load_file(object(XDP_FILTER)?)?;
        fs::remove_dir_all(pins)?;
        <&mut Xdp>::try_from(ebpf.program_mut(XDP_FILTER).context("xdp-filter has changed")?)?.load()?;

        let map = ebpf.map_mut(name).context("xdp-filter has changed")?;
        let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)?;
        for prefix in prefixes::list(count, ipv6) {
            let value = PerCpuValues::try_from(vec![BY_SOURCE; cpus.get() as usize])?;
            match prefix.first {
                IpAddr::V4(first) => {
                    PerCpuHashMap::<_, [u8; 4], u64>::try_from(&mut *map)?.insert(&first.octets(), value, 0)?
                }
                IpAddr::V6(first) => {
                    PerCpuHashMap::<_, [u8; 16], u64>::try_from(&mut *map)?.insert(&first.octets(), value, 0)?
                }
            }
        }
        Ok(Self(ebpf))
    }

    pub fn fd(&self) -> Result<ProgramFd> {
        Ok(self.0.program(XDP_FILTER).context("xdp-filter has changed")?.fd()?.try_clone()?)
    }
}

/// One of the BPF objects that come with xdp-tools.
pub fn object(name: &str) -> Result<PathBuf> {
    let folders = fs::read_dir("/usr/lib")?.flatten().map(|entry| entry.path()).chain(["/usr/lib".into()]);
    let mut objects = folders.map(|folder| folder.join(format!("bpf/{name}.o")));
    objects.find(|object| object.exists()).with_context(|| format!("no {name}.o\n  fix: install xdp-tools"))
}

/// The benchmark's programs as plain `xdp` ones, since a tail call cannot go from `xdp.frags` to xdp-filter.
pub fn without_frags(mut object: Vec<u8>) -> Vec<u8> {
    const SECTION: &[u8] = b"xdp.frags\0";
    while let Some(start) = object.windows(SECTION.len()).position(|bytes| bytes == SECTION) {
        object[start + "xdp".len()] = 0;
    }
    object
}

/// Has nftables drop all that arrives on the veth, after it has looked in a set of `count` prefixes, if any.
pub fn nftables(server: &Namespace, count: u32, ipv6: bool) -> Result<()> {
    let (kind, header) = if ipv6 { ("ipv6_addr", "ip6") } else { ("ipv4_addr", "ip") };
    let elements: Vec<_> = prefixes::list(count, ipv6).map(|prefix| prefix.to_string()).collect();
    let (set, rule) = match count {
        0 => Default::default(),
        _ => (
            format!(
                "set listed {{ type {kind}; flags interval; auto-merge; elements = {{ {} }}; }}",
                elements.join(",\n")
            ),
            format!("{header} saddr @listed drop;"),
        ),
    };
    ingress(server, &set, &format!("policy drop; {rule}"))
}

/// Adds to the nftables chain that all arrivals on the veth meet, and to its table.
pub fn ingress(server: &Namespace, set: &str, rules: &str) -> Result<()> {
    let chain = format!("chain arrivals {{ type filter hook ingress device {DEVICE} priority 0\n{rules}\n}}");
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, format!("table netdev bench {{\n{set}\n{chain}\n}}\n"))?;
    run(server.command("nft").arg("--file").arg(file.path()))?.success().map(drop)
}
