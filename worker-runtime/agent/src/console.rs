//! Where the processes' output goes on the machine that the user looks at.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use roundel_membership::Rank;
use roundel_net::random_secret;
use tracing::warn;

use crate::output::{OutputSink, StreamId, StreamKind, Writer};

/// This process's own stdout and stderr, and perhaps files.
#[derive(Default)]
pub(crate) struct Console {
    /// Whether each line begins with its rank and stream.
    pub(crate) tags: bool,
    pub(crate) timestamps: bool,
    /// Gets a copy of the output, in a folder for each rank.
    pub(crate) log_folder: Option<PathBuf>,
    /// Gets what the function of `horovod.run` returns.
    pub(crate) result_folder: Option<PathBuf>,
    /// A file is emptied only when it is first opened, so that a rank that starts again adds to it.
    pub(crate) opened_files: Mutex<HashSet<PathBuf>>,
}

impl Console {
    fn open_log_file(
        &self,
        log_folder: &Path,
        Rank(rank): Rank,
        size: usize,
        name: &str,
    ) -> io::Result<File> {
        let folder = log_folder.join(format!("rank.{rank:0width$}", width = (size - 1).to_string().len()));
        let path = folder.join(name);
        let is_new = self.opened_files.lock().insert(path.clone());
        fs::create_dir_all(&folder)
            .and_then(|()| {
                File::options().create(true).write(true).truncate(is_new).append(!is_new).open(path)
            })
            .map_err(|error| io::Error::other(format!("cannot write in {}: {error}", folder.display())))
    }
}

impl OutputSink for Console {
    fn open(&self, StreamId { rank, size, kind }: StreamId) -> io::Result<Writer> {
        let (name, screen): (_, Writer) = match kind {
            StreamKind::Stdout => ("stdout", Box::new(io::stdout())),
            StreamKind::Stderr => ("stderr", Box::new(io::stderr())),
            StreamKind::Result => {
                let folder = self.result_folder.as_ref().ok_or(io::ErrorKind::NotFound)?;
                return Ok(Box::new(File::create(folder.join(format!("result.{}", random_secret()?)))?));
            }
        };
        let tag = if self.tags { format!("[{rank}]<{name}>:") } else { String::new() };
        let log_file = self
            .log_folder
            .as_ref()
            .map(|folder| self.open_log_file(folder, rank, size, name))
            .transpose()?;
        Ok(Box::new(TaggedWriter { timestamps: self.timestamps, log_file, ..TaggedWriter::new(screen, tag) }))
    }
}

/// Begins each line with a tag. One write stays one write, so ranks do not cut into each other.
pub(crate) struct TaggedWriter {
    screen: Writer,
    tag: String,
    timestamps: bool,
    log_file: Option<File>,
    at_line_start: bool,
}

impl TaggedWriter {
    pub(crate) fn new(screen: Writer, tag: String) -> Self {
        Self { screen, tag, timestamps: false, log_file: None, at_line_start: true }
    }
}

impl Write for TaggedWriter {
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
        if let Some(Err(error)) = self.log_file.as_mut().map(|file| file.write_all(&tagged)) {
            warn!("the file with the lines of {} ends here: {error}", self.tag);
            self.log_file = None;
        }
        self.screen.write_all(&tagged).and_then(|()| self.screen.flush()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
