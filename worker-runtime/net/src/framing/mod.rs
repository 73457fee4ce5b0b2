//! Messages on a byte stream. A message is one line of JSON, and every reader limits its length.
//!
//! Raw bytes follow a message that says how many there are. The agents of older releases speak this
//! format to the operator, so it is permanent.
//!
//! | the stream | to read it |
//! | --- | --- |
//! | blocks | [`read`] and [`read_bytes`] |
//! | is polled | a [`Decoder`] |
//! | is tokio's | a [`MessageStream`] |

mod blocking;
mod codec;
mod stream;

pub use blocking::{read, read_bytes, write, write_bytes};
pub use codec::{Decoder, encode};
pub use stream::{MemoryBudget, MessageStream, Received};
