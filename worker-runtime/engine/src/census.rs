//! Whether ranks can use NCCL together, and the ids with which they do.

use std::io::Write;
use std::sync::Once;

use roundel_collectives::{self as collectives, Group, Mesh, Rank};
use roundel_gpu::nccl::{self, Version, abi::UniqueId};
use roundel_gpu::{Device, Seat, Team};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, Result, mismatch};

/// From here on, `NCCL_MULTI_RANK_GPU_ENABLE` lets ranks share a GPU.
const SHARING_SINCE: Version = Version(23_000);
/// Older versions are known to hang in an abort, or in the non-blocking mode that it needs.
const SAFE_ABORTS_SINCE: Version = Version(22_700);

/// What a rank says of itself.
#[derive(Serialize, Deserialize)]
pub(crate) struct Card {
    /// Its NCCL's version, or why it has none.
    nccl: std::result::Result<String, String>,
    /// NCCL refuses two ranks for which this is equal.
    gpu: Option<([u8; 16], Option<String>)>,
    pub(crate) demands_nccl: bool,
}

impl Card {
    /// Without a CUDA driver, NCCL is not even loaded.
    pub(crate) fn own(device: Option<&Device>, demands_nccl: bool) -> Self {
        let version =
            roundel_gpu::driver_version().and_then(|_| nccl::library()).map(|library| library.version);
        let may_share = version.as_ref().is_ok_and(|version| *version >= SHARING_SINCE)
            && std::env::var("NCCL_MULTI_RANK_GPU_ENABLE").is_ok_and(|value| value == "1");
        Self {
            nccl: version.map(|version| version.to_string()).map_err(|error| error.to_string()),
            gpu: device.filter(|_| !may_share).map(|device| (device.uuid, std::env::var("NCCL_HOSTID").ok())),
            demands_nccl,
        }
    }

    pub(crate) fn has_nccl(&self) -> bool {
        self.nccl.is_ok()
    }
}

/// Why these ranks cannot use NCCL. It reads the same on all of them.
pub(crate) fn obstacle(cards: &[Card], ranks: &[Rank]) -> Option<String> {
    let ranked = || ranks.iter().copied().zip(cards);
    let mut users = rustc_hash::FxHashMap::default();
    if let Some((first, second)) =
        ranked().find_map(|(rank, card)| Some((users.insert(card.gpu.as_ref()?, rank)?, rank)))
    {
        return Some(format!(
            "ranks {first} and {second} share a GPU. To give each its own, choose it by hvd.local_rank()"
        ));
    }
    if let Some((rank, cause)) = ranked().find_map(|(rank, card)| Some((rank, card.nccl.as_ref().err()?))) {
        return Some(format!("rank {rank} has no NCCL: {cause}"));
    }
    let versions =
        mismatch::variants(ranked().filter_map(|(rank, card)| Some((rank, card.nccl.clone().ok()?))))?;
    Some(format!("the versions of NCCL differ: {versions}"))
}

pub(crate) fn refusal(obstacle: &str) -> String {
    format!("ROUNDEL_REQUIRE_NCCL is set, but {obstacle}.")
}

pub(crate) fn warn_once(obstacle: &str) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        let _ = writeln!(
            std::io::stderr(),
            "roundel: GPU tensors go through host memory, which is slow, because {obstacle}."
        );
    });
}

pub(crate) fn warn_of_unsafe_aborts() {
    static WARNED: Once = Once::new();
    let Ok(nccl::Library { version, .. }) = nccl::library() else { return };
    if *version < SAFE_ABORTS_SINCE {
        WARNED.call_once(|| {
            let _ = writeln!(
                std::io::stderr(),
                "roundel: NCCL {version} can hang when a worker is lost, which restarts the survivors. For an elastic job use {SAFE_ABORTS_SINCE} or later."
            );
        });
    }
}

/// Every rank's `mine`, in the group's order.
pub(crate) fn exchange<T: Serialize + DeserializeOwned>(
    mesh: &mut Mesh,
    group: Group<'_>,
    mine: &T,
) -> Result<Vec<T>> {
    let encoded = encode(mine)?;
    let lengths =
        collectives::allgather(mesh, group, &(encoded.len() as u32).to_le_bytes(), &vec![4; group.size()])?;
    let lengths: Vec<_> =
        lengths.as_chunks().0.iter().map(|length| u32::from_le_bytes(*length) as usize).collect();
    decode(&collectives::allgather(mesh, group, &encoded, &lengths)?, group.size())
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|error| Error::Codec(error.to_string()))
}

/// Reads `count` values that lie back to back.
pub(crate) fn decode<T: DeserializeOwned>(mut bytes: &[u8], count: usize) -> Result<Vec<T>> {
    let garbled =
        |_| Error::Codec("another rank cannot be understood; it may run another version of Roundel".into());
    (0..count)
        .map(|_| {
            postcard::take_from_bytes(bytes).map(|(value, rest)| (value, bytes = rest).0).map_err(garbled)
        })
        .collect()
}

/// The first rank of each communicator makes its id. With `slots`, there are two levels besides.
pub(crate) fn seats(mesh: &mut Mesh, group: Group<'_>, slots: Option<usize>) -> Result<Team<Seat>> {
    let (me, size) = (group.position(), group.size());
    // Each communicator's first rank, this rank's position in it, and its size.
    let mut places = vec![(0, me, size)];
    places.extend(
        slots
            .into_iter()
            .flat_map(|slots| [(me - me % slots, me % slots, slots), (me % slots, me / slots, size / slots)]),
    );
    let make = |(first, ..): &(usize, usize, usize)| {
        let id = (*first == me).then(|| nccl::library()?.unique_id()).transpose();
        // This needs no peer, so a new epoch would not help.
        id.map(|id| id.map(|id| id.0.to_vec())).map_err(|error| Error::Device(error.to_string()))
    };
    let ids: Vec<Vec<Option<Vec<u8>>>> =
        exchange(mesh, group, &places.iter().map(make).collect::<Result<_>>()?)?;
    let seat = |level: usize| {
        let (first, position, size) = *places.get(level)?;
        Some(Seat { id: UniqueId(ids[first].get(level)?.as_deref()?.try_into().ok()?), position, size })
    };
    let all = seat(0).ok_or_else(|| Error::Codec("the first rank sent no id for NCCL".into()))?;
    Ok(Team { all, levels: seat(1).zip(seat(2)).map(Into::into) })
}
