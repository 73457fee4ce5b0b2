//! The timeline that a script has asked for, and its file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use roundel_collectives::Rank;
use roundel_engine::tracker::{self, Recording};
use roundel_engine::{Error, Result};
use roundel_membership::MembershipId;

use crate::options::Options;
use crate::protocol::COORDINATOR;
use crate::trace::{ENDING, Trace};

struct Writer {
    path: PathBuf,
    file: File,
    /// Where the ending starts, which the next events overwrite.
    length: u64,
    trace: Trace,
}

impl Writer {
    fn create(path: &Path, recording: Recording) -> Result<Self> {
        let create = || {
            let trace = Trace::new(tracker::now(), recording);
            let mut writer = Self { path: path.into(), file: File::create(path)?, length: 0, trace };
            writer.flush().map(|()| writer)
        };
        create().map_err(|error| Error::Invalid(format!("cannot write the timeline to {path:?}: {error}")))
    }

    /// Each write ends the JSON array too, so the file is whole whenever the process dies.
    fn flush(&mut self) -> io::Result<()> {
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

struct Settings {
    path: PathBuf,
    recording: Recording,
}

impl Settings {
    fn new(path: PathBuf, mark_cycles: bool) -> Self {
        Self { path, recording: if mark_cycles { Recording::SpansAndRounds } else { Recording::Spans } }
    }
}

/// A process's timeline. It outlives each [`Monitor`](crate::Monitor), so one file goes on through
/// changes of membership.
pub struct Timeline {
    /// Every rank keeps these, since any may become rank 0.
    settings: Option<Settings>,
    /// Only rank 0 has one.
    writer: Option<Writer>,
}

impl Timeline {
    /// The timeline that `HOROVOD_TIMELINE` asks for, if any. Its file is made when a monitor starts.
    pub fn new(options: &Options) -> Self {
        let settings = options.timeline.clone().map(|path| Settings::new(path, options.mark_cycles));
        Self { settings, writer: None }
    }

    /// Starts a timeline in `path`, in place of the last one. Only the writer, rank 0, makes the file now.
    /// Call [`Monitor::synchronize`](crate::Monitor::synchronize) afterwards, so that all ranks record.
    pub fn start(&mut self, path: PathBuf, mark_cycles: bool, is_writer: bool) -> Result<()> {
        let settings = Settings::new(path, mark_cycles);
        match &mut self.writer {
            Some(writer) if writer.path == settings.path => writer.trace.recording = settings.recording,
            _ if is_writer => self.writer = Some(Writer::create(&settings.path, settings.recording)?),
            _ => {}
        }
        self.settings = Some(settings);
        Ok(())
    }

    /// Writes what has been collected, and closes the file.
    pub fn stop(&mut self) {
        self.flush();
        self.close();
    }

    /// Opens or closes the file as this process becomes rank 0 or ceases to be, and marks the change.
    pub(crate) fn enter_membership(&mut self, membership_id: MembershipId, rank: Rank) -> Result<()> {
        if rank != COORDINATOR {
            self.writer = None;
        } else if let Some(settings) = &self.settings
            && self.writer.is_none()
        {
            let mut path = settings.path.clone();
            // An earlier rank 0 has written that file. The name of the new one is public, as is the mark's.
            if membership_id > MembershipId(1) && path.exists() {
                let extension = path.extension().unwrap_or_default().to_owned();
                path.set_extension(format!("epoch-{membership_id}"));
                path.add_extension(extension);
            }
            self.writer = Some(Writer::create(&path, settings.recording)?);
        }
        if let Some(trace) = self.trace() {
            trace.mark("EPOCH", tracker::now(), &serde_json::json!({"membership": membership_id.0}));
        }
        Ok(())
    }

    /// What this process's file needs of the tracker.
    pub(crate) fn recording(&self) -> Recording {
        self.writer.as_ref().map_or(Recording::Off, |writer| writer.trace.recording)
    }

    pub(crate) fn trace(&mut self) -> Option<&mut Trace> {
        self.writer.as_mut().map(|writer| &mut writer.trace)
    }

    /// A full disk ends the timeline, and not the training.
    pub(crate) fn flush(&mut self) {
        if let Some(writer) = &mut self.writer
            && let Err(error) = writer.flush()
        {
            tracing::warn!("the timeline ends here, because {:?} cannot be written: {error}", writer.path);
            self.close();
        }
    }

    fn close(&mut self) {
        self.settings = None;
        self.writer = None;
    }
}
