//! The first exchange on a connection to the rendezvous.

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) const VERSION: u32 = 1;
/// For connecting, the TLS handshake and admission together.
pub(crate) const ADMISSION_TIMEOUT: Duration = Duration::from_secs(10);

/// An agent's first message.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hello {
    /// The newest version of the protocol that the agent speaks.
    pub version: u32,
    /// The job that it wants to join.
    pub job: String,
    /// Proof of which worker it is.
    pub token: String,
}

/// The server's answer to a [`Hello`].
#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Admitted,
    Refused {
        reason: String,
    },
    /// Ask the replica at this address.
    Redirect {
        address: String,
    },
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use roundel_membership::{Directive, Report};
    use roundel_net::framing::MessageStream;
    use serde::de::DeserializeOwned;
    use tokio::io::AsyncWriteExt;

    use super::*;

    const SAMPLES: [&str; 4] = [
        r#"{"version":1,"job":"a","token":"b"}"#,
        r#"{"Redirect":{"address":"a:1"}}"#,
        r#"{"host":{"address":"::1","ports":[7]},"attempt":1,"processes":[{"rank":0,"trouble":{"Absent":"y"}}],"leaving":true,"silent":[{"peer":"[::1]:8","overdue":false}]}"#,
        r#"{"revision":2,"order":{"Run":{"attempt":1,"roster":{"epoch":3,"key":"00","hosts":[],"position":0},"finishing":false}}}"#,
    ];

    /// Each line's message as JSON, up to the first that is refused. The bytes arrive `piece` at a time.
    fn decode<Message: DeserializeOwned + Serialize>(bytes: &[u8], piece: usize) -> Vec<String> {
        let (mut sender, receiver) = tokio::io::duplex(piece);
        let send = async move { _ = sender.write_all(bytes).await };
        let receive = async move {
            let (mut stream, mut messages) = (MessageStream::new(receiver, 200), Vec::new());
            while let Ok(received) = stream.receive::<Message>().await {
                assert!(received.length <= 200);
                messages.push(serde_json::to_string(&received.message).unwrap());
            }
            messages
        };
        tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap()
            .block_on(async { tokio::join!(send, receive).1 })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

        #[test]
        fn fuzzed_lines_decode_alike_however_they_are_cut(
            kind in 0..SAMPLES.len(),
            edits in prop::collection::vec((any::<prop::sample::Index>(), 0..4_usize, r#"[\[\]{}",:0-9e\-\n\\\x00\u{80}]{0,4}|9{30}|\[{250}"#), 0..4),
            piece in 1..64_usize,
        ) {
            let mut bytes = format!("{}\n", SAMPLES[kind]).repeat(3).into_bytes();
            for (at, removed, inserted) in &edits {
                let at = at.index(bytes.len());
                bytes.splice(at..bytes.len().min(at + removed), inserted.bytes());
            }
            let decode = [decode::<Hello>, decode::<Reply>, decode::<Report>, decode::<Directive>][kind];
            let whole = decode(&bytes, bytes.len());
            prop_assert!(whole.len() == 3 || !edits.is_empty());
            prop_assert_eq!(decode(&bytes, piece), whole);
        }
    }
}
