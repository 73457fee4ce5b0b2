//! The flags of `mpirun` and `horovodrun`: how many values each takes, and what it means for a job.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Launcher {
    Mpirun,
    /// The `mpiexec` of MPICH and Intel MPI, under its own name.
    Hydra,
    Horovodrun,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Meaning {
    Processes,
    PerHost,
    OnePerHost,
    /// Ranks go to each host in turn.
    Spread,
    MapBy,
    PerSocket,
    Hosts,
    HostFile,
    NotOnLauncher,
    MinProcesses,
    MaxProcesses,
    Discovery,
    /// `NAME` or `NAME=VALUE`.
    Export,
    /// `NAME VALUE` or `NAME=VALUE`.
    Set,
    ExportList,
    ExportAll(bool),
    Folder,
    FusionMegabytes,
    /// Its value is this variable's.
    Variable(&'static str),
    /// It sets this variable to 1 if true, and to 0 if false.
    Switch(&'static str, bool),
    /// One of Open MPI's parameters, and its value.
    Parameter,
    /// Open MPI's options for output, of which some name files.
    Output,
    /// Flags for `mpirun`.
    MpiArguments,
    /// It takes this many values, and concerns only how processes start, talk, bind to cores or print.
    Harmless(usize),
    /// It takes this many values, and changes the job in a way that a HorovodJob cannot. The text says what to do.
    Unsupported(usize, &'static str),
}

use Meaning::*;

pub const USE_LOGS: &str = "Remove it, and read the ranks' output with `kubectl horovod logs`.";
pub const USE_FLAGS: &str = "Write its settings as flags.";
const USE_DEADLINE: &str = "Remove it, and set runPolicy.activeDeadlineSeconds.";
const USE_BACKOFF: &str = "Remove it, and set runPolicy.backoffLimit.";

/// Open MPI's, MPICH's and Intel MPI's.
const MPIRUN: &[(Meaning, &str)] = &[
    (Processes, "np n c"),
    (PerHost, "N npernode ppn perhost"),
    (OnePerHost, "pernode"),
    (Spread, "bynode rr"),
    (MapBy, "map-by"),
    (PerSocket, "npersocket"),
    (Hosts, "H host hosts"),
    (HostFile, "hostfile machinefile default-hostfile f"),
    (NotOnLauncher, "nolocal"),
    (Export, "x"),
    (Set, "genv env"),
    (ExportList, "genvlist envlist"),
    (ExportAll(true), "genvall envall"),
    (ExportAll(false), "genvnone envnone"),
    (Folder, "wdir wd"),
    (Parameter, "mca gmca prtemca pmixmca omca"),
    (Output, "output"),
    (Unsupported(1, USE_LOGS), "output-filename outfile-pattern errfile-pattern"),
    (Unsupported(1, USE_FLAGS), "tune am"),
    (Unsupported(1, USE_DEADLINE), "timeout"),
    (Unsupported(1, USE_BACKOFF), "max-restarts"),
    (Unsupported(0, USE_BACKOFF), "enable-recovery"),
    (Unsupported(1, "Remove it, since every worker has equally many ranks."), "rankfile rf"),
    (Unsupported(1, "Remove it, and give the program's whole path."), "path"),
    (
        Harmless(1),
        "bind-to rank-by cpu-set cpu-list cpus-per-proc cpus-per-rank prefix stdin display launcher launcher-exec \
         bootstrap bootstrap-exec bootstrap-exec-args iface launch-agent prepend-pattern",
    ),
    (
        Harmless(0),
        "allow-run-as-root oversubscribe nooversubscribe tag-output timestamp-output merge-stderr-to-stdout \
         display-map display-devel-map display-allocation report-bindings use-hwthread-cpus bind-to-core \
         bind-to-socket byslot bycore noprefix leave-session-attached debug-daemons v verbose q quiet d l \
         prepend-rank print-rank-map print-all-exitcodes",
    ),
];

const HOROVODRUN: &[(Meaning, &str)] = &[
    (Processes, "np num-proc"),
    (PerHost, "slots-per-host"),
    (Hosts, "H hosts"),
    (HostFile, "hostfile"),
    (MinProcesses, "min-np min-num-proc"),
    (MaxProcesses, "max-np max-num-proc"),
    (Discovery, "host-discovery-script"),
    (FusionMegabytes, "fusion-threshold-mb"),
    (Variable("NCCL_SOCKET_IFNAME"), "network-interface network-interfaces"),
    (Variable("HOROVOD_TIMELINE"), "timeline-filename"),
    (Variable("HOROVOD_STALL_CHECK_TIME_SECONDS"), "stall-check-warning-time-seconds"),
    (Variable("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"), "stall-check-shutdown-time-seconds"),
    (Switch("NCCL_IB_DISABLE", true), "tcp"),
    (Switch("HOROVOD_HIERARCHICAL_ALLREDUCE", true), "hierarchical-allreduce"),
    (Switch("HOROVOD_TIMELINE_MARK_CYCLES", true), "timeline-mark-cycles"),
    (Switch("HOROVOD_STALL_CHECK_DISABLE", false), "stall-check"),
    (MpiArguments, "mpi-args"),
    (Unsupported(1, USE_LOGS), "output-filename"),
    (Unsupported(1, USE_FLAGS), "config-file"),
    (Unsupported(1, USE_DEADLINE), "elastic-timeout"),
    (Unsupported(1, USE_BACKOFF), "reset-limit"),
    (Harmless(2), "blacklist-cooldown-range"),
    (
        Harmless(1),
        "p ssh-port i ssh-identity-file start-timeout cycle-time-ms cache-capacity autotune-log-file \
         autotune-warmup-samples autotune-steps-per-sample autotune-bayes-opt-max-samples \
         autotune-gaussian-process-noise binding-args num-nccl-streams thread-affinity gloo-timeout-seconds \
         log-level",
    ),
    (
        Harmless(0),
        "verbose disable-cache gloo mpi jsrun hierarchical-allgather torus-allreduce autotune \
         mpi-threads-disable log-with-timestamp log-without-timestamp log-hide-timestamp \
         prefix-output-with-timestamp prefix-timestamp t",
    ),
];

impl Launcher {
    /// By a program's name or path.
    pub fn named(program: &str) -> Option<Self> {
        let name = program.rsplit('/').next()?;
        match name.split_once('.').unwrap_or((name, "")) {
            ("mpirun" | "mpiexec" | "orterun", "" | "openmpi") => Some(Self::Mpirun),
            ("mpirun" | "mpiexec", "mpich" | "hydra") => Some(Self::Hydra),
            ("horovodrun", "") => Some(Self::Horovodrun),
            _ => None,
        }
    }

    /// Launchers take most flags with one dash or two.
    pub fn meaning(self, flag: &str) -> Option<Meaning> {
        let table = if self == Self::Horovodrun { HOROVODRUN } else { MPIRUN };
        let find = |name: &str| {
            let row = table.iter().find(|(_, names)| names.split(' ').any(|each| each == name));
            row.map(|(meaning, _)| *meaning)
        };
        let name = flag.trim_start_matches('-');
        match name.strip_prefix("no-").filter(|_| self == Self::Horovodrun).map(find) {
            None => find(name),
            Some(Some(Switch(variable, value))) => Some(Switch(variable, !value)),
            Some(opposite) => opposite.filter(|meaning| *meaning == Harmless(0)),
        }
    }
}

impl Meaning {
    /// How many words follow the flag, of which `next` is the first.
    pub fn values(self, next: &str) -> usize {
        match self {
            Harmless(count) | Unsupported(count, _) => count,
            OnePerHost | Spread | NotOnLauncher | ExportAll(_) | Switch(..) => 0,
            Parameter => 2,
            Set if !next.contains('=') => 2,
            _ => 1,
        }
    }
}
