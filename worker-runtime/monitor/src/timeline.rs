//! The timeline that a script has asked for, and its file. Both outlive an epoch.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use roundel_membership::MembershipId;

use super::trace::{ENDING, Trace};
use super::{Options, say};
use roundel_engine::{Error, Result, tracker};

struct Writer {
    path: PathBuf,
    file: File,
    /// Where the ending starts, which the next events overwrite.
    length: u64,
    trace: Trace,
}

impl Writer {
    fn create(path: &Path, mark_cycles: bool) -> Result<Self> {
        let create = || {
            let trace = Trace::new(tracker::now(), mark_cycles);
            let mut writer = Self { path: path.into(), file: File::create(path)?, length: 0, trace };
            writer.flush().map(|()| writer)
        };
        create().map_err(|error| Error::Invalid(format!("cannot write the timeline to {path:?}: {error}")))
    }

    /// One write ends the array too, so the file is whole whenever the process dies.
    fn flush(&mut self) -> std::io::Result<()> {
        let text = &mut self.trace.text;
        if !text.is_empty() {
            text.extend(ENDING);
            self.file.write_all_at(text, self.length).inspect_err(|_| {
                let _ = self.file.write_all_at(ENDING, self.length);
                let _ = self.file.set_len(self.length + ENDING.len() as u64);
            })?;
            self.length += (text.len() - ENDING.len()) as u64;
            text.clear();
        }
        Ok(())
    }
}

pub struct Timeline {
    /// Every rank keeps the path and whether to mark cycles, since any may become rank 0.
    wish: Option<(PathBuf, bool)>,
    writer: Option<Writer>,
}

impl Timeline {
    pub fn new(options: &Options) -> Self {
        Self { wish: options.timeline.clone().map(|path| (path, options.mark_cycles)), writer: None }
    }

    /// A process that becomes rank 0 later keeps clear of the file that an earlier one wrote.
    pub(crate) fn enter(&mut self, membership_id: MembershipId, is_first: bool) -> Result<()> {
        match &self.wish {
            _ if !is_first => self.writer = None,
            Some((path, mark_cycles)) if self.writer.is_none() => {
                let mut path = path.clone();
                if membership_id > MembershipId(1) && path.exists() {
                    let extension = path.extension().unwrap_or_default().to_owned();
                    path.set_extension(format!("epoch-{membership_id}"));
                    path.add_extension(extension);
                }
                self.writer = Some(Writer::create(&path, *mark_cycles)?);
            }
            _ => {}
        }
        if let Some(trace) = self.trace() {
            trace.mark("EPOCH", tracker::now(), &serde_json::json!({"epoch": membership_id.0}));
        }
        Ok(())
    }

    pub fn start(&mut self, path: PathBuf, mark_cycles: bool, is_first: bool) -> Result<()> {
        match &mut self.writer {
            Some(writer) if writer.path == path => writer.trace.marks_cycles = mark_cycles,
            _ if is_first => self.writer = Some(Writer::create(&path, mark_cycles)?),
            _ => {}
        }
        self.wish = Some((path, mark_cycles));
        Ok(())
    }

    pub fn stop(&mut self) {
        self.flush();
        (self.wish, self.writer) = (None, None);
    }

    pub(crate) fn trace(&mut self) -> Option<&mut Trace> {
        self.writer.as_mut().map(|writer| &mut writer.trace)
    }

    /// A full disk ends the timeline, and not the training.
    pub(crate) fn flush(&mut self) {
        if let Some(writer) = &mut self.writer
            && let Err(error) = writer.flush()
        {
            say(&format!(
                "roundel: the timeline ends here, because {:?} cannot be written: {error}",
                writer.path
            ));
            (self.wish, self.writer) = (None, None);
        }
    }
}
