//! What each driver with native XDP can do, as of Linux 6.12's source.

/// This says whether it takes a packet in several buffers, and so any MTU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffers {
    One,
    /// It takes several from this version of Linux on.
    Several([u32; 2]),
}

#[derive(Clone, Copy, Debug)]
pub struct Driver {
    pub buffers: Buffers,
    /// It stops its queues when a program is attached or detached, and so loses traffic for a moment.
    pub resets: bool,
}

impl Driver {
    /// Finds it by the name that `ethtool -i` gives.
    pub fn named(name: &str) -> Option<Self> {
        let buffers = match name {
            "atlantic" | "bnxt_en" | "bonding" | "mlx5_core" | "mvneta" | "veth" => Buffers::Several([6, 1]),
            "fsl_enetc" | "ice" | "virtio_net" => Buffers::Several([6, 3]),
            "i40e" => Buffers::Several([6, 4]),
            "ionic" => Buffers::Several([6, 9]),
            "ena" | "fsl_dpaa2_eth" | "gve" | "hv_netvsc" | "igb" | "igc" | "ixgbe" | "ixgbevf" | "mana"
            | "mlx4_en" | "mvpp2" | "nfp" | "qede" | "sfc" | "tun" | "vmxnet3" => Buffers::One,
            _ => return None,
        };
        let resets = matches!(
            name,
            "atlantic"
                | "bnxt_en"
                | "ena"
                | "gve"
                | "i40e"
                | "ice"
                | "igb"
                | "ixgbe"
                | "mlx5_core"
                | "nfp"
                | "qede"
                | "vmxnet3"
        );
        Some(Self { buffers, resets })
    }

    pub fn takes_any_mtu(self, kernel: [u32; 2]) -> bool {
        matches!(self.buffers, Buffers::Several(since) if kernel >= since)
    }
}
