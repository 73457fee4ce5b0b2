//! This test counts the threads of its process, so it has a file of its own.
#![allow(clippy::unwrap_used)]

use std::time::Duration;
use std::{fs, thread};

use roundel_checkpoint::Store;

/// As often as rank 0 does it.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(4);

fn store_threads() -> usize {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    let names = tasks.filter_map(|task| fs::read_to_string(task.unwrap().path().join("comm")).ok());
    names.filter(|name| name.trim() == "roundel-store").count()
}

#[test]
fn renewing_a_lease_does_not_keep_the_threads_of_a_save_alive() {
    let location = tempfile::tempdir().unwrap();
    let store = Store::open(location.path().to_str().unwrap()).unwrap();
    let write = |run: &str| {
        store.write_lease(run, Some("holder".into())).unwrap();
        store_threads()
    };
    let most = thread::scope(|scope| {
        let writers = ["a", "b", "c", "d"].map(|run| scope.spawn(move || (0..50).map(|_| write(run)).max()));
        writers.map(|writer| writer.join().unwrap()).into_iter().flatten().max().unwrap()
    });
    assert!(most > 0);

    let mut left = (0..10).map(|_| {
        write("a");
        thread::sleep(RENEWAL_INTERVAL);
        store_threads()
    });
    assert_eq!(left.find(|&count| count == 0), Some(0));
}
