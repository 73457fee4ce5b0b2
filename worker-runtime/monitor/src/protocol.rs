//! What the coordinator and its clients tell each other, and how promptly.

use std::time::Duration;

use roundel_collectives::Rank;
use roundel_engine::tracker::{Batch, OpKey, RankStatus, Time};
use serde::{Deserialize, Serialize};

/// The rank whose monitor is the coordinator.
pub(crate) const COORDINATOR: Rank = Rank(0);
/// How often spans move towards the file.
pub(crate) const COLLECT_INTERVAL: Duration = Duration::from_millis(25);
/// A monitor that takes longer to answer is frozen or cut off.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
/// The longest that a timeline holds up the script.
pub(crate) const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub(crate) enum ClientMessage {
    /// Measures the clocks, and shows whether the coordinator answers.
    Ping {
        sent: Time,
        /// An idle coordinator polls only when it is asked to.
        wants_poll: bool,
    },
    /// The answer to the poll of this number.
    Status { poll: u64, status: RankStatus },
    /// Adding `offset` takes the batch's times to the coordinator's clock.
    Spans { batch: Batch, offset: i64 },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum CoordinatorMessage {
    Pong {
        sent: Time,
        received: Time,
    },
    /// Asks for the rank's status, with its open operations of each of `keys` counted.
    Poll {
        number: u64,
        is_recording: bool,
        keys: Vec<OpKey>,
    },
    /// Others wait for this rank to submit the operations that are listed.
    PrintStacks(String),
    /// A stall has lasted for too long, so the engine must stop, for this reason.
    Stop(String),
}
