//! Takes one run through seeded launches and faults of its store and its script, with the real elastic
//! loop, the real checkpointer and a real folder.
#![allow(clippy::unwrap_used)]

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::Mutex;
use roundel_checkpoint as checkpoint;
use roundel_checkpoint::{Contents, Dtype, PartBuffers, Pickles, Region, Selection, Serializer, Settings};
use roundel_checkpoint::{Export, Import, InterruptCheck, LastCommit, LastSave, LaunchContext};
use roundel_checkpoint::{Store, Tensor, TensorSource};
use roundel_session::launcher::Group;
use roundel_session::{
    Action, AfterSync, Checkpointing, ElasticLoop, Error, ExitCause, Result, Runtime, State,
};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

const SEEDS: u64 = 25;
const LAUNCHES: usize = 8;
const RUN: &str = "one";

/// What goes wrong at the end of a launch.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    NotFinite,
    /// The last save fails halfway.
    TornSave,
    BlockedStore,
    Crash,
}

/// A safeguard that is switched off, to show that the simulation would notice its absence.
#[derive(Clone, Copy, PartialEq)]
enum PlantedBug {
    None,
    NoFiniteCheck,
    TornCommitPassesForWhole,
    CheckpointNotLoaded,
    LastSaveNotRetried,
}

/// Both weights equal the step in every valid commit.
#[derive(Clone, Copy, Default)]
struct Values {
    step: f64,
    weights: [f64; 2],
}

impl Values {
    fn encode(self) -> Vec<u8> {
        [self.step, self.weights[0], self.weights[1]].into_iter().flat_map(f64::to_le_bytes).collect()
    }

    fn decode(bytes: &[u8]) -> Self {
        let [step, weights @ ..]: [f64; 3] =
            std::array::from_fn(|index| f64::from_le_bytes(bytes.as_chunks().0[index]));
        Self { step, weights }
    }
}

#[derive(Default)]
struct Memory {
    live: Values,
    saved: Values,
    tears_next_save: bool,
}

#[derive(Clone)]
struct Script {
    memory: Arc<Mutex<Memory>>,
    last_commit: Arc<LastCommit>,
    bug: PlantedBug,
}

fn script_error() -> Error {
    Error::Callback(Arc::new(std::io::Error::other("the script has failed")))
}

impl State for Script {
    fn last_commit(&self) -> &Arc<LastCommit> {
        &self.last_commit
    }

    fn share_local_work(&self) -> Result<()> {
        Ok(())
    }

    fn save(&self) -> Result<()> {
        let mut memory = self.memory.lock();
        memory.saved = memory.live;
        if memory.tears_next_save {
            memory.saved.weights[1] = -1.0;
            if self.bug != PlantedBug::TornCommitPassesForWhole {
                return Err(script_error());
            }
        }
        Ok(())
    }

    fn restore(&self) -> Result<()> {
        unreachable!("a job of a fixed size never rolls back")
    }

    fn reset(&self) -> Result<()> {
        unreachable!("every launch has one rank")
    }

    fn sync(&self, _: AfterSync) -> Result<()> {
        Ok(())
    }
}

impl Serializer for Script {
    fn export_obstacle(&self) -> checkpoint::Result<Option<String>> {
        Ok(None)
    }

    fn export(&self) -> checkpoint::Result<Box<dyn Export + '_>> {
        Ok(Box::new(Transfer { script: self, bytes: self.memory.lock().saved.encode() }))
    }

    fn end_export(&self) -> checkpoint::Result<()> {
        Ok(())
    }

    fn begin_import(&self) -> Box<dyn Import + '_> {
        Box::new(Transfer { script: self, bytes: Vec::new() })
    }
}

/// The only tensor of a checkpoint, on its way in either direction.
struct Transfer<'a> {
    script: &'a Script,
    bytes: Vec<u8>,
}

impl Export for Transfer<'_> {
    fn non_finite_weights(&self) -> checkpoint::Result<Vec<String>> {
        let is_finite = Values::decode(&self.bytes).weights.iter().all(|weight| weight.is_finite());
        Ok(if is_finite || self.script.bug == PlantedBug::NoFiniteCheck {
            Vec::new()
        } else {
            vec!["weights".into()]
        })
    }

    fn serialize(&mut self) -> checkpoint::Result<Contents> {
        let values = Tensor { name: "values".into(), dtype: Dtype::F64, shape: vec![3], shard: None };
        Ok(Contents { state: "{}".into(), tensors: vec![values] })
    }
}

impl TensorSource for Transfer<'_> {
    fn bytes(&mut self, _: usize) -> checkpoint::Result<&[u8]> {
        Ok(&self.bytes)
    }
}

impl PartBuffers for Transfer<'_> {
    fn prepare(
        &mut self,
        _: Option<&str>,
        _: &[Tensor],
        _: Pickles,
    ) -> checkpoint::Result<Vec<Option<Region>>> {
        Ok(vec![None])
    }

    fn buffer(&mut self, _: usize, length: usize) -> checkpoint::Result<&mut [u8]> {
        self.bytes.resize(length, 0);
        Ok(&mut self.bytes)
    }
}

impl Import for Transfer<'_> {
    fn finish(self: Box<Self>) -> checkpoint::Result<()> {
        if self.script.bug != PlantedBug::CheckpointNotLoaded {
            self.script.memory.lock().live = Values::decode(&self.bytes);
        }
        Ok(())
    }
}

thread_local! {
    /// What undoes the faults of the store, in this test's thread.
    static REPAIRS: RefCell<Vec<Box<dyn FnOnce()>>> = RefCell::default();
}

fn repair_store() {
    while let Some(repair) = REPAIRS.with_borrow_mut(Vec::pop) {
        repair();
    }
}

/// The store's owner, who reads the log and repairs the store when the run complains of it.
struct Owner;

impl<S: Subscriber> Layer<S> for Owner {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if *event.metadata().level() == Level::ERROR && !format!("{event:?}").contains("no longer finite") {
            assert!(REPAIRS.with_borrow(|repairs| !repairs.is_empty()), "it waits for a store that works");
            repair_store();
        }
    }
}

struct Run {
    location: PathBuf,
    random: u64,
    bug: PlantedBug,
}

impl Run {
    /// Knuth's linear congruential generator.
    fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        self.random =
            self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        choices[(self.random >> 33) as usize % choices.len()]
    }

    fn script(&self) -> Script {
        let last_commit = Arc::new(LastCommit::new(InterruptCheck::default()));
        Script { memory: Arc::default(), last_commit, bug: self.bug }
    }

    fn block_store(&self) {
        let (location, away) = (self.location.clone(), self.location.with_file_name("away"));
        fs::create_dir_all(&location).unwrap();
        fs::rename(&location, &away).unwrap();
        fs::write(&location, "").unwrap();
        let repair = move || fs::remove_file(&location).and_then(|()| fs::rename(away, location)).unwrap();
        REPAIRS.with_borrow_mut(|repairs| repairs.push(Box::new(repair)));
    }

    fn damage_files(&self) {
        for file in self.location.join(RUN).read_dir().into_iter().flatten() {
            let path = file.unwrap().path();
            if path.extension().is_some_and(|extension| extension == "safetensors") {
                let intact = fs::read(&path).unwrap();
                fs::write(&path, "damaged").unwrap();
                REPAIRS
                    .with_borrow_mut(|repairs| repairs.push(Box::new(|| fs::write(path, intact).unwrap())));
            }
        }
    }

    /// Checks every checkpoint too.
    fn latest_stored_step(&self) -> u64 {
        let store = Store::open(self.location.to_str().unwrap()).unwrap();
        let entries = store.list(RUN).unwrap();
        for entry in &entries {
            let file = self.location.join(RUN).join(&entry.file);
            let script = self.script();
            let mut transfer = Transfer { script: &script, bytes: Vec::new() };
            let selection = Selection::open(file.to_str().unwrap(), None).unwrap();
            selection.read(Pickles::Refused, &mut transfer).unwrap().header.unwrap();
            assert_eq!(
                Values::decode(&transfer.bytes).weights,
                [entry.step as f64; 2],
                "an invalid commit was stored"
            );
        }
        entries.first().map_or(0, |entry| entry.step)
    }

    fn launch(&mut self) {
        let saved = self.latest_stored_step();
        let last_step = saved + self.choose(&[1, 2, 3]);
        self.choose::<fn(&Self)>(&[Self::block_store, Self::damage_files, |_| (), |_| ()])(self);
        let fault = self.choose(&[
            Fault::NotFinite,
            Fault::TornSave,
            Fault::BlockedStore,
            Fault::Crash,
            Fault::None,
            Fault::None,
        ]);

        let runtime = start_process(&self.location);
        let script = self.script();
        let settings = runtime.checkpoint_settings().unwrap().unwrap();
        let checkpointing = Checkpointing {
            settings: Settings { store_retry_interval: Duration::ZERO, ..settings },
            serializer: Box::new(script.clone()),
        };
        let mut elastic =
            ElasticLoop::new(runtime.clone(), Box::new(script.clone()), Some(checkpointing)).unwrap();
        assert_eq!(elastic.advance().unwrap(), Action::Train);
        assert_eq!(script.memory.lock().live.step, saved as f64, "the run started from less than was saved");
        let trained =
            self.train(&runtime, &script, saved + 1..=last_step, fault).and_then(|()| elastic.advance());
        let closed = elastic.close(match self.bug {
            PlantedBug::LastSaveNotRetried => LastSave::TryOnce,
            _ => LastSave::UntilStored,
        });
        runtime.shut_down(ExitCause::Other).unwrap();
        repair_store();

        let has_succeeded = matches!((trained, closed), (Ok(Action::Return), Ok(())));
        let latest = self.latest_stored_step();
        assert!(latest >= saved);
        assert_eq!(has_succeeded, matches!(fault, Fault::None | Fault::BlockedStore));
        assert!(!has_succeeded || latest == last_step, "it succeeded with its last state unsaved");
    }

    fn train(
        &self,
        runtime: &Runtime,
        script: &Script,
        steps: std::ops::RangeInclusive<u64>,
        fault: Fault,
    ) -> Result<()> {
        for step in steps.clone() {
            let mut memory = script.memory.lock();
            memory.live = Values { step: step as f64, weights: [step as f64; 2] };
            match fault {
                Fault::NotFinite if step == *steps.end() => memory.live.weights[0] = f64::NAN,
                Fault::TornSave if step == *steps.end() => memory.tears_next_save = true,
                _ => {}
            }
            drop(memory);
            runtime.commit(script)?;
        }
        match fault {
            Fault::BlockedStore => self.block_store(),
            Fault::Crash => return Err(script_error()),
            _ => {}
        }
        Ok(())
    }
}

/// A job of one rank. Every launch has the same id, so none waits for the lease of another to lapse.
fn start_process(location: &Path) -> Arc<Runtime> {
    let variables = [("ROUNDEL_CHECKPOINT", location.to_str().unwrap()), ("ROUNDEL_RUN_ID", RUN)];
    let launch =
        LaunchContext { environment: variables.into_iter().collect(), folder: PathBuf::new(), id: 1 };
    let runtime = Arc::new(Runtime::new(launch, InterruptCheck::default(), |_| Ok(())));
    runtime
        .init(Group::Ranks(Vec::new()), Vec::new(), &|_, _, _| unreachable!("there is no torchrun"))
        .unwrap();
    runtime
}

fn simulate(bug: PlantedBug) {
    static LOGGING: Once = Once::new();
    LOGGING.call_once(|| {
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Owner)).unwrap()
    });
    for seed in 0..SEEDS {
        let folder = tempfile::tempdir().unwrap();
        let mut run = Run { location: folder.path().join("saved"), random: seed, bug };
        for _ in 0..LAUNCHES {
            run.launch();
        }
    }
}

#[test]
fn no_fault_of_the_store_or_the_script_loses_or_spoils_saved_work() {
    simulate(PlantedBug::None);
}

#[test]
#[should_panic = "an invalid commit was stored"]
fn a_missing_check_for_finite_weights_is_found() {
    simulate(PlantedBug::NoFiniteCheck);
}

#[test]
#[should_panic = "an invalid commit was stored"]
fn a_torn_commit_that_passes_for_whole_is_found() {
    simulate(PlantedBug::TornCommitPassesForWhole);
}

#[test]
#[should_panic = "started from less than was saved"]
fn a_start_from_the_top_is_found() {
    simulate(PlantedBug::CheckpointNotLoaded);
}

#[test]
#[should_panic = "with its last state unsaved"]
fn a_last_save_that_is_not_retried_is_found() {
    simulate(PlantedBug::LastSaveNotRetried);
}
