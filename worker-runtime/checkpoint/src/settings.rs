//! Where a run's checkpoints go, and how often.

use std::path::{Path, PathBuf};
use std::time::Duration;

use roundel_config::{Environment, InvalidVariable};

use crate::Pickles;

const RUN_ID: &str = "ROUNDEL_RUN_ID";
const ALLOW_PICKLE: &str = "ROUNDEL_ALLOW_PICKLE";
/// Begins a run id that was drawn at random, by `horovodrun` or here.
const DRAWN_RUN_PREFIX: &str = "local.";
const RESTART_COUNTS: [&str; 2] = ["TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"];
const DEFAULT_INTERVAL_SECONDS: u64 = 300;
const DEFAULT_KEEP: u64 = 3;
const STORE_RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// Why variables give no settings.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingsError {
    /// A variable has a value that cannot be used.
    #[error(transparent)]
    Variable(#[from] InvalidVariable),
    /// The run id would be no plain folder name.
    #[error("{RUN_ID} may hold only letters, digits, '.', '_' and '-', not '{0}'.")]
    RunId(String),
    /// This variable says that the launcher has restarted a run which has no name.
    #[error(
        "This launch is a restart ({0}), but has no {RUN_ID}, so it would start from the top. Set that to the name of the earlier run's folder."
    )]
    UnnamedRestart(&'static str),
}

/// The folder and the variables that a process was started with. A script may change both, and its
/// next launch must still find the checkpoints.
#[derive(Clone, Debug)]
pub struct LaunchContext {
    /// The variables.
    pub environment: Environment,
    /// Where a relative location begins.
    pub folder: PathBuf,
    /// Tells this launch from others. It names the run if nothing else does.
    pub id: u64,
}

/// How a run's checkpoints are kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The URL or absolute path of the folder of all runs.
    pub location: String,
    /// The run's id, which names its folder.
    pub run: String,
    /// The time from one checkpoint to the next.
    pub interval: Duration,
    /// How many checkpoints are kept.
    pub keep: usize,
    /// The run to start from while this one has no checkpoint.
    pub resume_from: Option<String>,
    /// Whether that run's checkpoint may hold more than ordinary data.
    pub pickles_of_other_runs: Pickles,
    /// The UID of the `HorovodJob`, if the operator has started this process.
    pub job_uid: Option<String>,
    /// How often a start or a last save that waits for the store tries again.
    pub store_retry_interval: Duration,
}

impl Settings {
    /// Gives `None` if no checkpoints are asked for. A variable of the `launch` wins over a `current`
    /// one, so a script can set only what its launcher has not.
    pub fn parse(launch: &LaunchContext, current: &Environment) -> Result<Option<Self>, SettingsError> {
        let source =
            |name| if launch.environment.text(name).is_some() { &launch.environment } else { current };
        let text = |name| source(name).text(name);
        let positive = |name| {
            source(name)
                .parse(name, "a whole number above 0", |text| text.parse().ok().filter(|n: &u64| *n > 0))
        };
        let Some(location) = text("ROUNDEL_CHECKPOINT") else { return Ok(None) };
        let run = match text(RUN_ID) {
            // Scripts that name their own run do so under horovodrun too, which has drawn an id by then.
            Some(drawn) if drawn.starts_with(DRAWN_RUN_PREFIX) => current.text(RUN_ID).unwrap_or(drawn),
            Some(named) => named,
            None => {
                match RESTART_COUNTS.into_iter().find(|name| text(name).is_some_and(|count| count != "0")) {
                    Some(name) => return Err(SettingsError::UnnamedRestart(name)),
                    None => format!("{DRAWN_RUN_PREFIX}{:08x}", launch.id as u32),
                }
            }
        };
        if !is_plain_name(&run) {
            return Err(SettingsError::RunId(run));
        }
        // An interval is added to the time of day, which must not overflow.
        let interval =
            positive("ROUNDEL_CHECKPOINT_INTERVAL")?.unwrap_or(DEFAULT_INTERVAL_SECONDS).min(u32::MAX.into());
        Ok(Some(Self {
            location: if location.contains("://") { location } else { absolute(&launch.folder, &location) },
            run,
            interval: Duration::from_secs(interval),
            keep: positive("ROUNDEL_CHECKPOINT_KEEP")?.unwrap_or(DEFAULT_KEEP) as usize,
            resume_from: text("ROUNDEL_RESUME_FROM"),
            pickles_of_other_runs: match source(ALLOW_PICKLE).flag(ALLOW_PICKLE)? {
                Some(true) => Pickles::Allowed,
                Some(false) | None => Pickles::Refused,
            },
            job_uid: text("ROUNDEL_JOB_UID"),
            store_retry_interval: STORE_RETRY_INTERVAL,
        }))
    }

    /// The URL or path of the run's own folder.
    pub(crate) fn run_folder(&self) -> String {
        format!("{}/{}", self.location.trim_end_matches('/'), self.run)
    }
}

fn is_plain_name(run: &str) -> bool {
    !run.starts_with(['.', '-'])
        && run.chars().all(|each| each.is_ascii_alphanumeric() || "._-".contains(each))
}

fn absolute(folder: &Path, path: &str) -> String {
    folder.join(path).components().collect::<PathBuf>().to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(launched: &[(&str, &str)], current: &[(&str, &str)]) -> Result<Settings, SettingsError> {
        let environment = launched.iter().copied().collect();
        let launch = LaunchContext { environment, folder: "/home".into(), id: 0xabc };
        Settings::parse(&launch, &current.iter().copied().collect()).map(Option::unwrap)
    }

    #[test]
    fn a_script_can_set_only_what_its_launcher_has_not() {
        let launched = [("ROUNDEL_CHECKPOINT", "./runs/"), (RUN_ID, "one"), ("ROUNDEL_CHECKPOINT_KEEP", " ")];
        let current = [("ROUNDEL_CHECKPOINT", "x"), (RUN_ID, "two"), ("ROUNDEL_CHECKPOINT_KEEP", "7")];
        let settings = parse(&launched, &current).unwrap();
        assert_eq!((settings.run_folder().as_str(), settings.keep), ("/home/runs/one", 7));
    }

    #[test]
    fn a_script_can_name_a_run_whose_id_was_drawn() {
        let launched = [("ROUNDEL_CHECKPOINT", "s3://bucket"), (RUN_ID, "local.1234")];
        assert_eq!(parse(&launched, &[(RUN_ID, "own")]).unwrap().run_folder(), "s3://bucket/own");
        assert_eq!(parse(&launched, &[]).unwrap().run, "local.1234");
        assert_eq!(parse(&launched[..1], &[]).unwrap().run, "local.00000abc");
    }

    #[test]
    fn a_run_id_cannot_lead_to_another_folder() {
        for run in ["..", "a/b", "-a", "é"] {
            let settings = parse(&[("ROUNDEL_CHECKPOINT", "runs"), (RUN_ID, run)], &[]);
            assert_eq!(settings, Err(SettingsError::RunId(run.into())));
        }
    }
}
