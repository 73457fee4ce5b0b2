//! What each slot runs, and the variables that tell a process its place in the job.

use std::ffi::OsString;
use std::process::Command;
use std::sync::Arc;

use roundel_config::Environment;
use roundel_membership::RankAssignment;
use roundel_membership::supervisor::Mode;

use crate::output::OutputSink;
use crate::ports;

/// Names the folder with the `horovod` package.
pub(crate) const PACKAGE_VARIABLE: &str = "ROUNDEL_PYTHON_PATH";

/// Names and values. Of two with the same name, the later counts.
pub(crate) type Variables = Vec<(OsString, OsString)>;

/// This process's environment, with `variables` on top of it.
pub(crate) fn environment_with(variables: &Variables) -> Environment {
    std::env::vars_os().chain(variables.iter().cloned()).collect()
}

#[derive(Clone)]
pub(crate) struct Program {
    /// Never empty.
    pub(crate) command: Vec<OsString>,
    /// What the processes get on top of the variables that they inherit.
    pub(crate) variables: Variables,
    inherited: Arc<Environment>,
    /// What the user calls this host, if not by its own name.
    pub(crate) hostname: Option<String>,
    /// The function that `horovod.run` sends to each process.
    pub(crate) call: Option<Arc<[u8]>>,
    pub(crate) output: Arc<dyn OutputSink>,
}

impl Program {
    pub(crate) fn new(command: Vec<OsString>, variables: Variables, output: Arc<dyn OutputSink>) -> Self {
        let inherited = Arc::new(Environment::of_process());
        Self { command, variables, inherited, hostname: None, call: None, output }
    }

    /// The value that all processes would get, unless that is empty.
    pub(crate) fn variable(&self, name: &str) -> Option<OsString> {
        match self.variables.iter().rfind(|(each, _)| each == name) {
            Some((_, value)) => Some(value.clone()).filter(|value| !value.is_empty()),
            None => self.inherited.path(name).map(Into::into),
        }
    }

    pub(crate) fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.variables.push((name.into(), value.into()));
    }

    /// The command of one process, with all its variables.
    pub(crate) fn command_for(&self, assignment: &RankAssignment, mode: Mode) -> Command {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).envs(self.variables.iter().cloned());
        // With these variables of an outer launcher, the process would take that for its own.
        command.env_remove("TORCHELASTIC_RUN_ID").env_remove("ROUNDEL_SNAPSHOTS");
        let RankVariables { forced, defaults } = self.variables_for(assignment, mode);
        command.envs(forced).envs(defaults.into_iter().filter(|(name, _)| self.variable(name).is_none()));
        command
    }

    fn variables_for(&self, assignment: &RankAssignment, mode: Mode) -> RankVariables {
        let topology = assignment.topology();
        let membership = &assignment.membership;
        let as_text = |(name, number): (&'static str, usize)| (name, number.to_string());
        let horovods = [
            ("HOROVOD_RANK", topology.rank),
            ("HOROVOD_SIZE", topology.size),
            ("HOROVOD_LOCAL_RANK", topology.local_rank),
            ("HOROVOD_LOCAL_SIZE", topology.local_size),
            ("HOROVOD_CROSS_RANK", topology.cross_rank),
            ("HOROVOD_CROSS_SIZE", topology.cross_size),
        ];
        let torchruns = [
            ("RANK", topology.rank),
            ("WORLD_SIZE", topology.size),
            ("LOCAL_RANK", topology.local_rank),
            ("LOCAL_WORLD_SIZE", topology.local_size),
            ("GROUP_RANK", membership.position),
            ("NODE_RANK", membership.position),
            ("GROUP_WORLD_SIZE", membership.hosts.len()),
            ("ROLE_RANK", topology.rank),
            ("ROLE_WORLD_SIZE", topology.size),
        ];

        let machine_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let mut forced = Vec::from(horovods.map(as_text));
        forced.push(("HOROVOD_HOSTNAME", self.hostname.clone().unwrap_or_else(machine_name)));
        forced.push(("PYTHONUNBUFFERED", "1".into()));
        if membership.elastic.is_some() {
            forced.push(("HOROVOD_ELASTIC", "1".into()));
        }

        let first_host = &membership.hosts[0];
        let mut defaults = vec![
            ("MASTER_ADDR", first_host.address.to_string()),
            ("MASTER_PORT", ports::master_port(first_host.ports[0]).to_string()),
        ];
        // Left alone, each process would start a thread for every core.
        if topology.local_size > 1 {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            defaults.push(("OMP_NUM_THREADS", (cores / topology.local_size).max(1).to_string()));
        }

        match mode {
            // In a pod, such a variable is there because the template's author has set it.
            Mode::Pod { .. } => defaults.extend(torchruns.map(as_text)),
            // Under horovodrun it is left over from an outer launcher.
            Mode::Launcher => forced.extend(torchruns.map(as_text)),
        }
        RankVariables { forced, defaults }
    }
}

/// The variables that the agent sets for one process.
struct RankVariables {
    forced: Vec<(&'static str, String)>,
    /// These give way to the user's values.
    defaults: Vec<(&'static str, String)>,
}
