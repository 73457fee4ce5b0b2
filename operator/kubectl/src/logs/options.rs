//! The flags of `logs`.

use clap::{Args, value_parser};

use crate::error::{Result, refuse};

#[derive(Args)]
pub struct Logs {
    /// The job's name
    pub(super) job: String,
    /// Print only this rank, from whichever pods hold it, with nothing in front
    #[arg(long, value_name = "N")]
    pub(super) rank: Option<u32>,
    /// Go on until the job ends, and exit 0 only if it completes
    #[arg(short, long)]
    pub(super) follow: bool,
    /// Start this many lines before the end of each worker's log
    #[arg(long, value_name = "LINES", value_parser = value_parser!(i64).range(-1..), allow_negative_numbers = true)]
    pub(super) tail: Option<i64>,
    /// Put each line's time in front
    #[arg(long)]
    pub(super) timestamps: bool,
    #[command(flatten)]
    pub(super) reach: Reach,
}

#[derive(Args, Clone, Copy)]
pub struct Reach {
    /// The most pods whose logs are read at once. Each takes a connection
    #[arg(long, value_name = "N", default_value_t = 200)]
    max_log_requests: usize,
}

impl Reach {
    pub fn check(self, pods: usize) -> Result<()> {
        if pods > self.max_log_requests {
            refuse!(
                "{pods} pods are over the limit of {}. Use `kubectl horovod logs --rank`, or raise --max-log-requests.",
                self.max_log_requests
            );
        }
        Ok(())
    }
}
