//! Opens a file that may turn out to be a pipe.

use std::{fs::File, io::Read, os::unix::fs::FileTypeExt, path::Path};

use anyhow::{Result, ensure};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{Mode, OFlags, fcntl_setfl},
    io::Errno,
};

use crate::types::error::Hinted;

/// This is how long a pipe's writer may take to turn up.
const GRACE: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };

/// A plain `open` of a pipe waits for a writer, for ever. Reads of this file do not wait either.
pub fn open_at_once(path: &Path) -> Result<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

/// Waits for a slow writer, as in `<(curl …)`, but not for one that is not there.
pub fn open(path: &Path) -> Result<impl Read + use<>> {
    let file = open_at_once(path)?;
    let mut first = Vec::new();
    if file.metadata()?.file_type().is_fifo() && poll(&mut [PollFd::new(&file, PollFlags::IN)], Some(&GRACE))? == 0 {
        let mut byte = [0];
        match rustix::io::read(&file, &mut byte) {
            Err(Errno::AGAIN) => {}
            read => {
                ensure!(read? > 0, Hinted::new("it is a pipe that nothing writes to").fix("start the writer first"));
                first.extend(byte);
            }
        }
    }
    fcntl_setfl(&file, OFlags::empty())?;
    Ok(std::io::Cursor::new(first).chain(file))
}
