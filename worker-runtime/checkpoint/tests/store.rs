//! Checkpoints in a folder. The Python tests cover S3.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::PathBuf;

use roundel_checkpoint::{Contents, Dtype, Error, Header, PartBuffers, Pickles, Region, Result, SaveId};
use roundel_checkpoint::{Selection, Store, Tensor, TensorSource, Writer};
use tempfile::TempDir;

const FORMAT_1: &[u8] = include_bytes!("../../python/tests/stored/format-1/step-000000000003.ckpt");

/// Tensors of bytes, on their way in either direction.
#[derive(Default)]
struct Bytes {
    tensors: Vec<Vec<u8>>,
    wanted: Option<Region>,
}

impl TensorSource for Bytes {
    fn bytes(&mut self, index: usize) -> Result<&[u8]> {
        Ok(&self.tensors[index])
    }
}

impl PartBuffers for Bytes {
    fn prepare(&mut self, _: Option<&str>, tensors: &[Tensor], _: Pickles) -> Result<Vec<Option<Region>>> {
        self.tensors = vec![Vec::new(); tensors.len()];
        Ok(vec![self.wanted.clone(); tensors.len()])
    }

    fn buffer(&mut self, index: usize, length: usize) -> Result<&mut [u8]> {
        self.tensors[index].resize(length, 0);
        Ok(&mut self.tensors[index])
    }
}

fn header(step: u64, ranks: u64) -> Header {
    Header { step, training_milliseconds: 5, ranks }
}

struct Run {
    location: TempDir,
    store: Store,
    writer: Writer,
}

impl Run {
    fn new() -> Self {
        let location = TempDir::with_prefix("a folder, 100% #1 ").unwrap();
        fs::create_dir(location.path().join("run")).unwrap();
        let store = Store::open(location.path().to_str().unwrap()).unwrap();
        Self { writer: Writer::new(&store, "run"), location, store }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.location.path().join("run").join(name)
    }

    fn files(&self, part_of_name: &str) -> Vec<PathBuf> {
        let mut files: Vec<_> = self.path("").read_dir().unwrap().map(|file| file.unwrap().path()).collect();
        files.retain(|file| file.file_name().unwrap().to_str().unwrap().contains(part_of_name));
        files.sort();
        files
    }

    fn save(&mut self, step: u64, tensors: &[Vec<u8>], keep: usize) {
        let describe = |(index, bytes): (usize, &Vec<u8>)| Tensor {
            name: format!("{index:02}"),
            dtype: Dtype::U8,
            shape: vec![bytes.len() as u64],
            shard: None,
        };
        let contents =
            Contents { state: "{}".into(), tensors: tensors.iter().enumerate().map(describe).collect() };
        self.writer
            .save(header(step, 1), &contents, &mut Bytes { tensors: tensors.to_vec(), wanted: None })
            .unwrap();
        self.writer.prune(keep).unwrap();
    }

    /// One of the three columns of a matrix whose elements count from 0.
    fn save_column(&self, save: SaveId, rank: u64) {
        let shard = Some(Region { start: vec![0, rank], shape: vec![2, 1] });
        let tensors = vec![Tensor { name: "matrix".into(), dtype: Dtype::U8, shape: vec![2, 3], shard }];
        let mut bytes = Bytes { tensors: vec![vec![rank as u8, rank as u8 + 3]], wanted: None };
        let contents = Contents { state: "{}".into(), tensors };
        Writer::new(&self.store, "run").save_share(save, rank, &contents, &mut bytes).unwrap();
    }

    fn selection(&self, step: u64) -> Selection {
        Selection::open(self.path("").to_str().unwrap(), Some(step)).unwrap()
    }

    /// Gives `None` if it is damaged.
    fn load_region(&self, step: u64, wanted: Option<Region>) -> Option<Vec<Vec<u8>>> {
        let mut bytes = Bytes { wanted, ..Bytes::default() };
        self.selection(step).read(Pickles::Refused, &mut bytes).unwrap().header.map(|_| bytes.tensors)
    }

    fn load(&self, step: u64) -> Option<Vec<Vec<u8>>> {
        self.load_region(step, None)
    }

    fn new_bytes(&self, step: u64) -> u64 {
        let selection = self.selection(step);
        selection.summarize(&selection.entries().unwrap()[0]).unwrap().new_bytes
    }

    fn steps(&self) -> Vec<u64> {
        self.store.list("run").unwrap().iter().map(|entry| entry.step).collect()
    }
}

#[test]
fn tensors_come_back_whatever_chunks_they_span() {
    let mut run = Run::new();
    let pattern: Vec<u8> = (0..251).collect();
    let tensors =
        [0, 1, 8 << 20, 0, (9 << 20) + 3].map(|length| pattern.repeat(length / 251 + 1)[..length].to_vec());
    run.save(7, &tensors, 1);
    assert!(run.load(7).unwrap() == tensors);
}

#[test]
fn flipped_bits_and_cuts_are_found_all_over_both_formats() {
    let mut run = Run::new();
    run.save(1, &[b"one".to_vec(), b"two".to_vec()], 1);
    fs::write(run.path("step-000000000003.ckpt"), FORMAT_1).unwrap();
    let files = run.files("");
    assert_eq!(files.len(), 3);
    for (file, step) in files.iter().zip([1, 1, 3]) {
        let (intact, selection) = (fs::read(file).unwrap(), run.selection(step));
        for at in (0..intact.len()).filter(|at| *at < 64 || at % 7 == 0 || intact.len() - at < 8) {
            let mut flipped = intact.clone();
            flipped[at] ^= 1 << (at % 8);
            for damaged in [&flipped[..], &intact[..at]] {
                fs::write(file, damaged).unwrap();
                let verdict = selection.verify(&selection.entries().unwrap()[0]);
                assert!(matches!(verdict, Err(Error::Damaged(_))), "byte {at} of {file:?}: {verdict:?}");
            }
        }
        fs::write(file, intact).unwrap();
        assert!(run.load(step).is_some());
    }
}

#[test]
fn what_has_not_changed_is_written_once_and_outlives_its_checkpoint() {
    let mut run = Run::new();
    let tensors = |step| [vec![0; 300], vec![step as u8; 700]];
    for step in 1..=4 {
        // A new process has only the folder to go by.
        run.writer = Writer::new(&run.store, "run");
        run.save(step, &tensors(step), 1);
        assert_eq!(run.new_bytes(step), if step == 1 { 1000 } else { 700 });
    }
    assert_eq!((run.steps(), run.files(".safetensors").len()), (vec![4], 2));
    assert_eq!(run.load(4).unwrap(), tensors(4));
}

#[test]
fn a_small_constant_keeps_no_large_file_alive_and_is_moved_only_once() {
    let mut run = Run::new();
    for (step, new_bytes) in [(1, 1010), (2, 1010), (3, 1000)] {
        run.save(step, &[vec![0; 10], vec![step as u8; 1000]], 1);
        assert_eq!(run.new_bytes(step), new_bytes);
    }
    assert!(run.files("step-000000000001").is_empty());
}

#[test]
fn layers_that_freeze_one_by_one_pin_at_most_the_size_of_the_state() {
    let mut run = Run::new();
    for step in 0..8 {
        let tensors: Vec<_> = (0..8).map(|layer| vec![step.min(layer); 10_000]).collect();
        run.save(step.into(), &tensors, 1);
        let stored: u64 = run.files(".safetensors").iter().map(|file| file.metadata().unwrap().len()).sum();
        assert!(stored < 2 * 80_000 + 5000, "{stored} bytes at step {step}");
        assert_eq!(run.load(step.into()).unwrap(), tensors);
    }
}

#[test]
fn an_earlier_file_that_is_gone_or_damaged_is_not_referred_to() {
    let spoil = |file: &PathBuf| {
        let mut bytes = fs::read(file).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(file.with_extension("new"), bytes).unwrap();
        fs::rename(file.with_extension("new"), file).unwrap();
    };
    for fault in [spoil, |file: &PathBuf| fs::remove_file(file).unwrap()] {
        let (mut run, tensors) = (Run::new(), [vec![7; 100]]);
        run.save(1, &tensors, 2);
        fault(&run.files(".safetensors")[0]);
        run.save(2, &tensors, 2);
        assert_eq!((run.load(1), run.load(2).unwrap()), (None, tensors.to_vec()));
    }
}

#[test]
fn shards_make_a_checkpoint_only_together_and_are_read_only_where_wanted() {
    let (mut run, save) = (Run::new(), SaveId::draw(1));
    run.save_column(save, 2);
    run.save_column(save, 0);
    assert_eq!(run.writer.missing_shares(save, 3).unwrap(), [1]);
    assert!(matches!(run.writer.publish(save, 3, header(1, 3), "{}"), Err(Error::Unavailable(_))));
    assert!(matches!(run.writer.publish(save, 1, header(1, 3), "{}"), Err(Error::Incomplete(_))));
    run.writer.refuse_share(save, 1, "matrix").unwrap();
    assert!(matches!(run.writer.publish(save, 3, header(1, 3), "{}"), Err(Error::NotFinite(_))));
    assert_eq!(run.steps(), [0; 0]);

    run.save_column(save, 1);
    run.writer.publish(save, 3, header(1, 3), "{}").unwrap();
    assert_eq!(run.load(1).unwrap(), [[0, 1, 2, 3, 4, 5]]);
    let first = &run.files("rank-0.safetensors")[0];
    fs::write(first, vec![0; first.metadata().unwrap().len() as usize]).unwrap();
    let corner = Region { start: vec![1, 1], shape: vec![1, 2] };
    assert_eq!((run.load(1), run.load_region(1, Some(corner)).unwrap()), (None, vec![vec![4, 5]]));
}

#[test]
fn pruning_takes_both_formats_and_leftovers_and_spares_later_steps_and_other_files() {
    let mut run = Run::new();
    run.save(9, &[vec![9]], 2);
    run.save_column(SaveId::draw(8), 1);
    run.save_column(SaveId::draw(2), 1);
    let leftovers = ["step-000000000001.ckpt#1", "step-000000000002.0000abcd.rank-0.safetensors#1"];
    for name in leftovers.into_iter().chain(["step-1.ckpt", "model.safetensors"]) {
        fs::write(run.path(name), "").unwrap();
    }
    for step in 1..=3 {
        fs::write(run.path(&format!("step-{step:012}.ckpt")), FORMAT_1).unwrap();
    }
    run.save(3, &[vec![3]], 2);

    assert_eq!(run.steps(), [9, 3, 2]);
    let counts =
        ["#", "000002.", "000003.ckpt", "000008.", "step-1.", "model."].map(|part| run.files(part).len());
    assert_eq!(counts, [0, 1, 0, 3, 1, 1]);
    assert_eq!((run.load(9).unwrap(), run.load(3).unwrap()), (vec![vec![9]], vec![vec![3]]));
}

#[test]
fn a_manifest_that_cannot_be_read_keeps_its_files_until_it_is_pruned() {
    let mut run = Run::new();
    run.save(1, &[vec![1]], 2);
    let manifest = run.path("step-000000000001.json");
    let intact = fs::read(&manifest).unwrap();
    fs::write(&manifest, "damaged").unwrap();
    run.save(2, &[vec![2]], 2);
    fs::write(&manifest, intact).unwrap();
    assert_eq!(run.load(1).unwrap(), [[1]]);
}
