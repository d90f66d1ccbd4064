//! Writes packets as pcapng.

use std::{fs::File, io::Write, os::unix::fs::OpenOptionsExt, path::Path, time::Duration};

use anyhow::Result;
use pcap_file::{
    DataLink,
    pcapng::{
        PcapNgWriter,
        blocks::{
            enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption},
            interface_description::{InterfaceDescriptionBlock, InterfaceDescriptionOption},
            opt_common::CommonOption,
        },
    },
};

use crate::types::text::printable;

pub struct Record<'a> {
    pub interface: &'a str,
    /// Since 1970.
    pub time: Duration,
    /// As much of the frame as there is, and its length on the wire.
    pub bytes: &'a [u8],
    pub length: u32,
    /// It starts at the IP header.
    pub bare: bool,
    pub comment: Option<String>,
}

/// Every interface is described as Ethernet, since tcpdump refuses a file that mixes kinds of link.
pub struct Pcapng<W: Write> {
    writer: PcapNgWriter<W>,
    interfaces: Vec<String>,
    snaplen: u32,
}

/// Creates a file that only its owner can read, since packets hold other people's data.
pub fn create(path: &Path) -> std::io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

impl<W: Write> Pcapng<W> {
    pub fn new(output: W, snaplen: u32) -> Result<Self> {
        Ok(Self { writer: PcapNgWriter::new(output)?, interfaces: Vec::new(), snaplen })
    }

    pub fn output(&mut self) -> &mut W {
        self.writer.get_mut()
    }

    /// Gives the number of an interface, and describes it if it is new. tcpdump needs one before it reads on.
    pub fn describe(&mut self, name: &str) -> Result<u32> {
        let known = self.interfaces.iter().position(|own| own == name);
        if known.is_none() {
            let options = vec![InterfaceDescriptionOption::IfName(printable(name).into())];
            let block = InterfaceDescriptionBlock { linktype: DataLink::ETHERNET, snaplen: self.snaplen, options };
            self.writer.write_pcapng_block(block)?;
            self.interfaces.push(name.into());
        }
        Ok(known.unwrap_or(self.interfaces.len() - 1) as u32)
    }

    pub fn add(&mut self, Record { interface, time, bytes, length, bare, comment }: Record) -> Result<()> {
        let mut data = Vec::new();
        if bare {
            let is_v6 = bytes.first().is_some_and(|first| first >> 4 == 6);
            data.extend([0; 12]);
            data.extend(if is_v6 { libc::ETH_P_IPV6 as u16 } else { libc::ETH_P_IP as u16 }.to_be_bytes());
        }
        let (original_len, interface_id) = (length + data.len() as u32, self.describe(interface)?);
        data.extend(bytes);
        data.truncate(self.snaplen as usize);
        let options =
            Vec::from_iter(comment.map(|text| EnhancedPacketOption::Common(CommonOption::Comment(text.into()))));
        let block = EnhancedPacketBlock { interface_id, timestamp: time, original_len, data: data.into(), options };
        Ok(self.writer.write_pcapng_block(block).map(drop)?)
    }
}
