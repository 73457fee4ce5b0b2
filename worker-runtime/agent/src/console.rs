//! Where the processes' output goes on the machine that the user looks at.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use roundel_membership::Rank;
use roundel_rendezvous::local;

use crate::output::{Kind, Outlet, Sink, Source, say};

/// This process's own streams, and perhaps files.
#[derive(Default)]
pub(crate) struct Console {
    pub(crate) tags: bool,
    pub(crate) timestamps: bool,
    /// Holds a folder for each rank.
    pub(crate) copies: Option<PathBuf>,
    /// Holds what the function of `horovod.run` returns.
    pub(crate) results: Option<PathBuf>,
    /// A rank that starts again goes on in the files that it has begun, named as they were then.
    pub(crate) begun: Mutex<HashSet<PathBuf>>,
}

impl Console {
    fn copy(&self, folder: &Path, Rank(rank): Rank, size: usize, name: &str) -> io::Result<File> {
        let folder = folder.join(format!("rank.{rank:0width$}", width = (size - 1).to_string().len()));
        let is_new = self.begun.lock().insert(folder.join(name));
        fs::create_dir_all(&folder)
            .and_then(|()| {
                File::options()
                    .create(true)
                    .write(true)
                    .truncate(is_new)
                    .append(!is_new)
                    .open(folder.join(name))
            })
            .map_err(|error| io::Error::other(format!("cannot write in {}: {error}", folder.display())))
    }
}

impl Outlet for Console {
    fn open(&self, Source { rank, size, kind }: Source) -> io::Result<Sink> {
        let (name, screen): (_, Sink) = match kind {
            Kind::Stdout => ("stdout", Box::new(io::stdout())),
            Kind::Stderr => ("stderr", Box::new(io::stderr())),
            Kind::Result => {
                let folder = self.results.as_ref().ok_or(io::ErrorKind::NotFound)?;
                return Ok(Box::new(File::create(folder.join(format!("result.{}", local::secret()?)))?));
            }
        };
        let tag = if self.tags { format!("[{rank}]<{name}>:") } else { String::new() };
        let copy = self.copies.as_ref().map(|folder| self.copy(folder, rank, size, name)).transpose()?;
        Ok(Box::new(Tagged { timestamps: self.timestamps, copy, ..Tagged::new(screen, tag) }))
    }
}

/// Begins each line with a tag. One write stays one write, so ranks do not cut into each other.
pub(crate) struct Tagged {
    screen: Sink,
    tag: String,
    timestamps: bool,
    copy: Option<File>,
    at_line_start: bool,
}

impl Tagged {
    pub(crate) fn new(screen: Sink, tag: String) -> Self {
        Self { screen, tag, timestamps: false, copy: None, at_line_start: true }
    }
}

impl Write for Tagged {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let time =
            if self.timestamps { chrono::Local::now().format("%c").to_string() } else { String::new() };
        let mut tagged = Vec::new();
        for line in bytes.split_inclusive(|byte| *byte == b'\n') {
            if self.at_line_start {
                tagged.extend(time.bytes().chain(self.tag.bytes()));
            }
            tagged.extend(line);
            self.at_line_start = line.ends_with(b"\n");
        }
        if let Some(Err(error)) = self.copy.as_mut().map(|file| file.write_all(&tagged)) {
            say(format_args!("horovodrun: the file with the lines of {} ends here: {error}", self.tag));
            self.copy = None;
        }
        self.screen.write_all(&tagged).and_then(|()| self.screen.flush()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
