//! Limits the length of the lists in a report. An item can take far more memory than its text, so a
//! limit on the size of a message is not enough.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// A worker has no more slots than this, and watches no more peers.
const MAX_ITEMS: usize = 256;

/// Reads a list, and refuses one that is too long before it is built.
pub(crate) fn deserialize<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    deserializer.deserialize_seq(BoundedList(PhantomData))
}

struct BoundedList<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for BoundedList<T> {
    type Value = Vec<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "a list of {MAX_ITEMS} items at most")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
        let items = std::iter::from_fn(|| items.next_element().transpose());
        let mut list = items.take(MAX_ITEMS + 1).collect::<Result<Vec<_>, _>>()?;
        list.shrink_to_fit();
        if list.len() > MAX_ITEMS { Err(Error::invalid_length(list.len(), &self)) } else { Ok(list) }
    }
}
