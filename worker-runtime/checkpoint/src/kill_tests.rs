//! Kills a writer at a random call to the store, or stalls it there while another saves and prunes.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::BoxStream;
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
};
use object_store::{PutMultipartOptions, PutOptions, PutPayload, PutResult};
use parking_lot::Mutex;
use proptest::prelude::*;

use crate::file_name::FileName;
use crate::folder::{Folder, Leftovers};
use crate::reader::Opened;
use crate::{Contents, Dtype, Header, Region, Result, SaveId, Store, Tensor, TensorSource, Writer, format_2};

const RUN: &str = "run";
const TENSOR_BYTES: u64 = 6;

type StoreResult<T> = object_store::Result<T>;
type Gate = Arc<dyn Fn() -> StoreResult<()> + Send + Sync>;

/// Asks `gate` before each call, and before each file that it deletes.
struct Gated {
    objects: Arc<InMemory>,
    gate: Gate,
}

impl fmt::Debug for Gated {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("gated")
    }
}

impl fmt::Display for Gated {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

#[async_trait]
impl ObjectStore for Gated {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> StoreResult<PutResult> {
        (self.gate)()?;
        self.objects.put_opts(path, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> StoreResult<Box<dyn MultipartUpload>> {
        (self.gate)()?;
        self.objects.put_multipart_opts(path, options).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> StoreResult<GetResult> {
        (self.gate)()?;
        self.objects.get_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, StoreResult<Path>>,
    ) -> BoxStream<'static, StoreResult<Path>> {
        let gate = self.gate.clone();
        self.objects.delete_stream(paths.map(move |path| gate().and(path)).boxed())
    }

    fn list(&self, _: Option<&Path>) -> BoxStream<'static, StoreResult<ObjectMeta>> {
        unreachable!("a run's folder is flat")
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> StoreResult<ListResult> {
        (self.gate)()?;
        self.objects.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> StoreResult<()> {
        unreachable!("nothing is copied")
    }
}

fn store(objects: Arc<dyn ObjectStore>) -> Store {
    let runtime = Arc::new(tokio::runtime::Builder::new_current_thread().build().unwrap());
    Store { root: Folder { objects, runtime, path: Path::default(), leftovers: Leftovers::Expiring } }
}

/// Each tensor is filled with one byte, so that some stay as they were. The manifest's state lists those bytes.
#[derive(Clone, Debug)]
struct Save {
    step: u64,
    fills: [u8; 3],
    ranks: u64,
}

struct Fills(Vec<Vec<u8>>);

impl TensorSource for Fills {
    fn bytes(&mut self, index: usize) -> Result<&[u8]> {
        Ok(&self.0[index])
    }
}

impl Save {
    fn share(&self, rank: u64) -> (Contents, Fills) {
        let length = TENSOR_BYTES / self.ranks;
        let shard = (self.ranks > 1).then(|| Region { start: vec![rank * length], shape: vec![length] });
        let tensor = |index: usize| Tensor {
            name: index.to_string(),
            dtype: Dtype::U8,
            shape: vec![TENSOR_BYTES],
            shard: shard.clone(),
        };
        let contents = Contents { state: format!("{:?}", self.fills), tensors: (0..3).map(tensor).collect() };
        (contents, Fills(self.fills.iter().map(|fill| vec![*fill; length as usize]).collect()))
    }

    /// Gives whether the checkpoint was reported as saved, whatever then became of its pruning.
    fn run(&self, store: &Store, keep: usize) -> bool {
        let header = Header { step: self.step, training_milliseconds: 0, ranks: self.ranks };
        let (mut writer, (contents, mut fills)) = (Writer::new(store, RUN), self.share(0));
        let saved = if self.ranks == 1 {
            writer.save(header, &contents, &mut fills)
        } else {
            let save = SaveId::draw(self.step);
            let write = |rank| {
                let (contents, mut fills) = self.share(rank);
                Writer::new(store, RUN).save_share(save, rank, &contents, &mut fills)
            };
            (0..self.ranks)
                .rev()
                .try_for_each(write)
                .and_then(|()| writer.publish(save, self.ranks, header, &contents.state))
        };
        saved.map(|()| writer.prune(keep)).is_ok()
    }
}

/// The steps of the checkpoints that open. Each must hold what its own state says.
fn sound_steps(store: &Store) -> Vec<u64> {
    let folder = store.root.child(RUN);
    let check = |entry: crate::Entry| {
        let Opened::Format2(manifest) = Opened::new(&folder, &entry).ok()? else { unreachable!() };
        let fills: Vec<u8> = serde_json::from_str(manifest.state.get()).unwrap();
        for (tensor, fill) in manifest.index.tensors.iter().zip(fills) {
            let mut bytes = Vec::new();
            format_2::read_whole(&folder, tensor, &mut bytes).unwrap();
            assert_eq!(bytes, [fill; TENSOR_BYTES as usize]);
        }
        Some(entry.step)
    };
    store.list(RUN).unwrap().into_iter().filter_map(check).collect()
}

#[derive(Clone, Debug)]
enum Fault {
    Kill,
    /// A dropped worker and its successor save at once.
    Overtaken(Save),
}

fn saves() -> impl Strategy<Value = Save> {
    (0..3_u64, [0..2_u8, 0..2, 0..3], prop::sample::select(&[1, 1, 2][..]))
        .prop_map(|(step, fills, ranks)| Save { step, fills, ranks })
}

fn faults() -> impl Strategy<Value = (usize, Fault)> {
    (0..32_usize, prop_oneof![Just(Fault::Kill), saves().prop_map(Fault::Overtaken)])
}

/// Gives the latest step that any writer has reported as saved.
fn run_with_fault(
    objects: &Arc<InMemory>,
    save: &Save,
    keep: usize,
    (at, fault): (usize, Fault),
) -> Option<u64> {
    let (calls, direct, saved) = (AtomicUsize::new(0), objects.clone(), Arc::new(Mutex::new(None)));
    let saved_by_other = saved.clone();
    let gate = move || {
        match (&fault, calls.fetch_add(1, Ordering::Relaxed)) {
            (Fault::Kill, call) if call >= at => {
                return Err(object_store::Error::Generic { store: "test", source: "killed".into() });
            }
            // A thread that drives one runtime cannot wait for another.
            (Fault::Overtaken(other), call) if call == at => std::thread::scope(|scope| {
                scope.spawn(|| {
                    *saved_by_other.lock() = other.run(&store(direct.clone()), keep).then_some(other.step)
                });
            }),
            _ => {}
        }
        Ok(())
    };
    let gated = store(Arc::new(Gated { objects: objects.clone(), gate: Arc::new(gate) }));
    let own = save.run(&gated, keep).then_some(save.step);
    own.max(*saved.lock())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(0), ..ProptestConfig::default() })]

    #[test]
    fn no_kill_and_no_second_writer_takes_a_saved_step_away_or_leaves_files_for_good(
        keep in 1..3_usize,
        history in prop::collection::vec((saves(), faults()), 1..6),
    ) {
        let objects = Arc::new(InMemory::new());
        let (direct, mut saved) = (store(objects.clone()), None);
        for (save, (at, fault)) in history {
            // Steps stay, rise, and go back by one, as after a rollback.
            let near = |save: Save| Save { step: (saved.unwrap_or(0) + save.step).saturating_sub(1), ..save };
            let is_kill = matches!(fault, Fault::Kill);
            let fault = if let Fault::Overtaken(other) = fault { Fault::Overtaken(near(other)) } else { fault };
            let damaged_before = direct.list(RUN).unwrap().len() - sound_steps(&direct).len();
            saved = saved.max(run_with_fault(&objects, &near(save), keep, (at, fault)));
            let sound = sound_steps(&direct);
            prop_assert!(sound.first().copied() >= saved, "step {saved:?} was saved, and {sound:?} are sound");
            prop_assert!(!is_kill || direct.list(RUN).unwrap().len() - sound.len() <= damaged_before);
        }

        prop_assert!(Save { step: 100, fills: [0; 3], ranks: 1 }.run(&direct, 1), "the last save has failed");
        let folder = direct.root.child(RUN);
        let Opened::Format2(manifest) = Opened::new(&folder, &direct.list(RUN).unwrap()[0]).unwrap() else { unreachable!() };
        let needed: BTreeSet<_> = manifest.index.files.into_keys().chain([FileName::Manifest(100)]).collect();
        prop_assert_eq!(BTreeSet::from_iter(folder.list().unwrap().files.into_keys()), needed);
    }
}
