//! Finds the checkpoint to go on from. A run starts from the top only if nothing is known to have been saved.

use crate::{Entry, Error, Header, PartBuffers, Pickles, Result, SearchResult, Settings, Store, reader};

const HOW_TO_GO_ON: &str = "Put the files back. Or give that work up by starting a new run, which can name this one in \
    resumeFrom (ROUNDEL_RESUME_FROM) to go on from what is left.";
/// How much of a job's UID ends the id of a run that has no `runName`.
const UID_PREFIX_LENGTH: usize = 8;

fn read_first_valid(
    store: &Store,
    run: &str,
    newest: u64,
    pickles: Pickles,
    buffers: &mut dyn PartBuffers,
) -> Result<SearchResult> {
    let folder = store.root.child(run);
    let list = || Ok(store.list(run)?.into_iter().filter(|entry| entry.step <= newest).collect());
    reader::first_valid(&folder, list, |opened| opened.read(&folder, pickles, buffers))
}

/// Fails if the store ends before `saved_step`, which is what the operator has recorded.
pub(crate) fn require_all_saved(store: &Store, settings: &Settings, saved_step: Option<u64>) -> Result<()> {
    let latest = store.list(&settings.run)?.first().map(|entry| entry.step);
    let Some(saved) = saved_step.filter(|_| latest < saved_step) else { return Ok(()) };
    let found = latest.map_or("has no checkpoint".into(), |step| format!("ends at step {step}"));
    Err(Error::LostWork(format!(
        "step {saved} was saved, but {} {found}. Every node must see the same files there. {HOW_TO_GO_ON}",
        settings.run_folder()
    )))
}

/// Reads the run's latest valid checkpoint, or while it has none that of the run in `resumeFrom`.
/// Steps after `newest` are passed over.
pub(crate) fn find_start(
    store: &Store,
    settings: &Settings,
    saved_step: Option<u64>,
    newest: u64,
    buffers: &mut dyn PartBuffers,
) -> Result<SearchResult> {
    if store.list(&settings.run)?.is_empty() {
        return match &settings.resume_from {
            Some(name) => read_other_run(store, settings, name, newest, buffers).map(without_training_time),
            None => Ok(SearchResult::default()),
        };
    }
    let found = read_first_valid(store, &settings.run, newest, Pickles::Allowed, buffers)?;
    if found.header.is_none() {
        return Err(Error::LostWork(format!(
            "no checkpoint in {} is sound. {HOW_TO_GO_ON} {}",
            settings.run_folder(),
            found.damage.join(" ")
        )));
    }
    let is_of_another_job = settings.job_uid.is_some() && saved_step.is_none();
    Ok(if is_of_another_job { without_training_time(found) } else { found })
}

/// Another job's training time does not count towards this job's goodput.
fn without_training_time(found: SearchResult) -> SearchResult {
    SearchResult { header: found.header.map(|header| Header { training_milliseconds: 0, ..header }), ..found }
}

fn read_other_run(
    store: &Store,
    settings: &Settings,
    name: &str,
    newest: u64,
    buffers: &mut dyn PartBuffers,
) -> Result<SearchResult> {
    let found = match last_run_to_save(store, name, &settings.run)? {
        Some((run, _)) => read_first_valid(store, &run, newest, settings.pickles_of_other_runs, buffers)?,
        None => SearchResult::default(),
    };
    if found.header.is_none() {
        let missing = format!("{} has no checkpoint of {name} to resume from.", settings.location);
        return Err(Error::NothingToResume([vec![missing], found.damage].concat().join(" ")));
    }
    Ok(found)
}

/// Of the runs whose id is `name`, or goes on from it after a dot: the one that has saved last, with
/// its checkpoints.
fn last_run_to_save(store: &Store, name: &str, own_run: &str) -> Result<Option<(String, Vec<Entry>)>> {
    let mut candidates = Vec::new();
    for run in store.runs()? {
        if run != own_run && format!("{run}.").starts_with(&format!("{name}.")) {
            let entries = store.list(&run)?;
            if !entries.is_empty() {
                candidates.push((run, entries));
            }
        }
    }
    Ok(candidates.into_iter().max_by_key(|(_, entries)| entries.iter().map(|entry| entry.written).max()))
}

/// Says what a job of the same name had saved before this one was made.
pub(crate) fn describe_earlier_run(store: &Store, settings: &Settings) -> Option<String> {
    let (job, suffix) = settings.run.rsplit_once('.')?;
    if !settings.job_uid.as_ref()?.chars().take(UID_PREFIX_LENGTH).eq(suffix.chars()) {
        return None;
    }
    // An error is passed over, since a job may be allowed to list only its own folder.
    let (run, entries) = last_run_to_save(store, job, &settings.run).ok()??;
    Some(format!(
        "Starting from the top, though the earlier run {run} has saved step {}. To go on from there, make the job \
         again with checkpoint.resumeFrom. With checkpoint.runName, one manifest both starts and resumes.",
        entries.first()?.step
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::LaunchContext;

    #[test]
    fn a_store_that_is_behind_what_was_saved_is_not_used() {
        for (present, words) in [(None, "has no checkpoint"), (Some(401), "ends at step 401")] {
            let folder = tempfile::tempdir().unwrap();
            std::fs::create_dir(folder.path().join("one")).unwrap();
            if let Some(step) = present {
                std::fs::write(folder.path().join(format!("one/step-{step:012}.ckpt")), "").unwrap();
            }
            let environment = [("ROUNDEL_CHECKPOINT", "."), ("ROUNDEL_RUN_ID", "one")].into_iter().collect();
            let launch = LaunchContext { environment, folder: folder.path().into(), id: 0 };
            let settings = Settings::parse(&launch, &launch.environment).unwrap().unwrap();
            let store = Store::open(&settings.location).unwrap();

            require_all_saved(&store, &settings, present).unwrap();
            let Err(Error::LostWork(text)) = require_all_saved(&store, &settings, Some(992)) else {
                panic!("the missing step went unnoticed")
            };
            assert!(text.starts_with("step 992 was saved, but ") && text.contains(words), "{text}");
        }
    }
}
