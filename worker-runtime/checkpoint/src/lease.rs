//! Keeps a run to one writer, which renews a small file in the run's folder.
//!
//! No clocks are compared: a lease has lapsed when its file has stayed the same for as long as it was watched.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use crate::{Error, InterruptCheck, Result, Store};

pub(crate) const RENEWAL_INTERVAL: Duration = Duration::from_secs(4);
pub(crate) const LEASE_TIMEOUT: Duration = Duration::from_secs(15);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Lease {
    pub(crate) store: Store,
    pub(crate) run: String,
    /// All ranks of a job are one holder, so a new rank 0 waits for nobody.
    pub(crate) holder: String,
}

impl Lease {
    /// If the last writer was killed, this takes `timeout`.
    pub(crate) fn acquire(&self, timeout: Duration, interrupt: InterruptCheck) -> Result<()> {
        if let Some(first) = self.text_of_another_holder()? {
            let deadline = Instant::now() + timeout;
            while Instant::now() < deadline {
                interrupt.sleep(WATCH_INTERVAL.min(timeout))?;
                match self.text_of_another_holder()? {
                    None => break,
                    Some(text) if text == first => {}
                    Some(_) => return Err(Error::RunInUse(self.run.clone())),
                }
            }
        }
        self.write()
    }

    pub(crate) fn renew(&self) -> Result<()> {
        match self.text_of_another_holder()? {
            Some(_) => Err(Error::RunInUse(self.run.clone())),
            None => self.write(),
        }
    }

    /// If the store is down, the lease lapses by itself.
    pub(crate) fn release(&self) {
        if let Ok(None) = self.text_of_another_holder() {
            let _ = self.store.write_lease(&self.run, None);
        }
    }

    fn text_of_another_holder(&self) -> Result<Option<String>> {
        Ok(self.store.read_lease(&self.run)?.filter(|text| text.split(' ').next() != Some(&self.holder)))
    }

    /// The text is new each time, which shows a watcher that the holder is alive.
    fn write(&self) -> Result<()> {
        let nonce = RandomState::new().hash_one(Instant::now());
        self.store.write_lease(&self.run, Some(format!("{} {nonce:016x}", self.holder)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_that_is_not_renewed_lapses_and_its_holder_is_told() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path().to_str().unwrap()).unwrap();
        let [killed, next_rank_0, other] = ["a", "a", "b"].map(|holder| Lease {
            store: store.clone(),
            run: "one".into(),
            holder: holder.into(),
        });
        for lease in [&killed, &next_rank_0, &other] {
            lease.acquire(Duration::from_millis(100), InterruptCheck::default()).unwrap();
        }
        assert!(matches!(killed.renew(), Err(Error::RunInUse(_))));
        killed.release();
        assert!(store.read_lease("one").unwrap().unwrap().starts_with("b "));
    }
}
