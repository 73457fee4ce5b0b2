//! Checkpoints in a folder. The Python tests cover S3.
#![allow(clippy::unwrap_used)]

use std::fs;

use roundel_checkpoint::{Error, Header, Result, Store};
use tempfile::TempDir;

fn store() -> (TempDir, Store) {
    let folder = TempDir::with_prefix("a folder, 100% #1 ").unwrap();
    let store = Store::open(folder.path().to_str().unwrap()).unwrap();
    (folder, store)
}

fn header(step: u64, parts: &[Vec<u8>]) -> Header {
    Header {
        step,
        training_milliseconds: 5,
        ranks: 2,
        parts: parts.iter().map(|part| part.len() as u64).collect(),
    }
}

fn save(store: &Store, step: u64, parts: &[Vec<u8>]) {
    let mut writer = store.write("run", &header(step, parts)).unwrap();
    for part in parts {
        writer.write(part).unwrap();
    }
    writer.finish().unwrap();
}

fn load(store: &Store, step: u64) -> Result<Vec<Vec<u8>>> {
    let mut reader = store.read("run", step)?;
    let mut parts: Vec<_> = reader.header.parts.iter().map(|length| vec![0; *length as usize]).collect();
    parts.iter_mut().try_for_each(|part| reader.read(part))?;
    reader.finish().map(|()| parts)
}

fn steps(store: &Store) -> Vec<u64> {
    store.list("run").unwrap().iter().map(|entry| entry.step).collect()
}

#[test]
fn parts_come_back_whatever_chunks_they_span() {
    let (_folder, store) = store();
    let parts =
        [0, 1, 8 << 20, 0, (17 << 20) + 3].map(|length| (0..length).map(|at| (at % 251) as u8).collect());
    save(&store, 7, &parts);
    assert!(load(&store, 7).unwrap() == parts);
}

#[test]
fn every_flipped_bit_and_every_cut_is_found() {
    let (folder, store) = store();
    save(&store, 1, &[b"pickle".to_vec(), b"tensor".to_vec()]);
    let file = folder.path().join("run/step-000000000001.ckpt");
    let intact = fs::read(&file).unwrap();
    for at in 0..intact.len() {
        let mut flipped = intact.clone();
        flipped[at] ^= 1 << (at % 8);
        for damaged in [&flipped[..], &intact[..at]] {
            fs::write(&file, damaged).unwrap();
            assert!(matches!(load(&store, 1), Err(Error::Damaged(_))), "byte {at}");
        }
    }
}

#[test]
fn a_later_format_is_not_taken_for_damage() {
    let (folder, store) = store();
    let mut bytes = b"ROUNDEL\0\x02\0\0\0\0\0\0\0".to_vec();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    fs::create_dir(folder.path().join("run")).unwrap();
    fs::write(folder.path().join("run/step-000000000001.ckpt"), bytes).unwrap();
    assert!(matches!(load(&store, 1), Err(Error::Newer(2))));
}

#[test]
fn an_unfinished_checkpoint_never_shows_and_is_cleared_away() {
    let (folder, store) = store();
    let parts = [vec![1; 9 << 20]];
    let mut killed = store.write("run", &header(1, &parts)).unwrap();
    killed.write(&parts[0]).unwrap();
    std::mem::forget(killed);
    assert!(store.write("run", &header(2, &parts)).unwrap().finish().is_err());
    assert_eq!(steps(&store), [0; 0]);
    save(&store, 3, &[]);

    assert_eq!(folder.path().join("run").read_dir().unwrap().count(), 1);
}

#[test]
fn pruning_spares_later_steps_and_other_files() {
    let (folder, store) = store();
    for step in [9, 1, 2, 3] {
        save(&store, step, &[]);
    }
    let own = folder.path().join("run/step-1.ckpt");
    fs::write(&own, "the user's").unwrap();
    store.prune("run", 3, 2).unwrap();
    assert_eq!((steps(&store), own.exists()), (vec![9, 3, 2], true));
}
