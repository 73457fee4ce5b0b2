//! The flags that do no more than set a variable, their keys in a config file, and the flags that do nothing.

use std::collections::BTreeMap;
use std::path::Path;

use clap::{Arg, ArgAction, ArgMatches};
use serde_json::Value;

use super::files::read_text;
use crate::program::Variables;

const MAX_CONFIG_BYTES: usize = 1 << 20;
const MAX_CONFIG_DEPTH: usize = 16;
/// The nodes that YAML aliases repeat count too, as their text does towards the limit on bytes.
const MAX_CONFIG_NODES: usize = 10_000;
const LOG_LEVELS: [&str; 6] = ["TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL"];

#[derive(Clone, Copy)]
enum ValueKind {
    Whole,
    Number,
    Fraction,
    Mebibytes,
    Text,
    Level,
    /// The flag means yes, and its opposite is `--no-` and the same.
    Switch,
    /// A switch whose variable is 1 for no.
    Inverted,
}

/// A flag, its key in a config file if it has one, its variable, and its kind of value.
type Setting = (&'static str, &'static str, &'static str, ValueKind);

#[rustfmt::skip]
const SETTINGS: [Setting; 24] = [
    ("fusion-threshold-mb", "params.fusion_threshold_mb", "HOROVOD_FUSION_THRESHOLD", ValueKind::Mebibytes),
    ("cycle-time-ms", "params.cycle_time_ms", "HOROVOD_CYCLE_TIME", ValueKind::Number),
    ("cache-capacity", "params.cache_capacity", "HOROVOD_CACHE_CAPACITY", ValueKind::Whole),
    ("hierarchical-allreduce", "params.hierarchical_allreduce", "HOROVOD_HIERARCHICAL_ALLREDUCE", ValueKind::Switch),
    ("hierarchical-allgather", "params.hierarchical_allgather", "HOROVOD_HIERARCHICAL_ALLGATHER", ValueKind::Switch),
    ("torus-allreduce", "params.torus_allreduce", "HOROVOD_TORUS_ALLREDUCE", ValueKind::Switch),
    ("autotune", "autotune.enabled", "HOROVOD_AUTOTUNE", ValueKind::Switch),
    ("autotune-log-file", "autotune.log_file", "HOROVOD_AUTOTUNE_LOG", ValueKind::Text),
    ("autotune-warmup-samples", "autotune.warmup_samples", "HOROVOD_AUTOTUNE_WARMUP_SAMPLES", ValueKind::Whole),
    ("autotune-steps-per-sample", "autotune.steps_per_sample", "HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE", ValueKind::Whole),
    ("autotune-bayes-opt-max-samples", "autotune.bayes_opt_max_samples", "HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES", ValueKind::Whole),
    ("autotune-gaussian-process-noise", "autotune.gaussian_process_noise", "HOROVOD_AUTOTUNE_GAUSSIAN_PROCESS_NOISE", ValueKind::Fraction),
    ("timeline-filename", "timeline.filename", "HOROVOD_TIMELINE", ValueKind::Text),
    ("timeline-mark-cycles", "timeline.mark_cycles", "HOROVOD_TIMELINE_MARK_CYCLES", ValueKind::Switch),
    ("stall-check", "stall_check.enabled", "HOROVOD_STALL_CHECK_DISABLE", ValueKind::Inverted),
    ("stall-check-warning-time-seconds", "stall_check.warning_time_seconds", "HOROVOD_STALL_CHECK_TIME_SECONDS", ValueKind::Whole),
    ("stall-check-shutdown-time-seconds", "stall_check.shutdown_time_seconds", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", ValueKind::Whole),
    ("mpi-threads-disable", "library_options.mpi_threads_disable", "HOROVOD_MPI_THREADS_DISABLE", ValueKind::Switch),
    ("num-nccl-streams", "library_options.num_nccl_streams", "HOROVOD_NUM_NCCL_STREAMS", ValueKind::Whole),
    ("thread-affinity", "library_options.thread_affinity", "HOROVOD_THREAD_AFFINITY", ValueKind::Whole),
    ("gloo-timeout-seconds", "library_options.gloo_timeout_seconds", "HOROVOD_GLOO_TIMEOUT_SECONDS", ValueKind::Whole),
    ("tcp", "", "NCCL_IB_DISABLE", ValueKind::Switch),
    ("log-level", "logging.level", "HOROVOD_LOG_LEVEL", ValueKind::Level),
    ("log-with-timestamp", "logging.with_timestamp", "HOROVOD_LOG_HIDE_TIME", ValueKind::Inverted),
];

impl ValueKind {
    /// The variable's value, or what was expected in place of `text`.
    fn convert(self, text: &str) -> Result<String, String> {
        let number = text.trim().parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0);
        let truth = parse_boolean(text);
        let (value, expected) = match self {
            Self::Whole => {
                (number.filter(|number| number.fract() == 0.0), "a whole number that is not negative")
            }
            Self::Number => (number, "a number that is not negative"),
            Self::Fraction => (number.filter(|number| *number <= 1.0), "a number from 0 to 1"),
            Self::Mebibytes => {
                (number.map(|number| (number * f64::from(1 << 20)).round()), "a number that is not negative")
            }
            Self::Switch => (truth.map(f64::from), "true or false"),
            Self::Inverted => (truth.map(|truth| f64::from(!truth)), "true or false"),
            Self::Level if !LOG_LEVELS.contains(&text.to_uppercase().as_str()) => {
                return Err(format!("expected one of {}", LOG_LEVELS.join(", ")));
            }
            Self::Level => return Ok(text.to_uppercase()),
            Self::Text => return Ok(text.into()),
        };
        value.map(|value| value.to_string()).ok_or_else(|| format!("expected {expected}"))
    }
}

fn parse_boolean(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" | "" => Some(false),
        _ => None,
    }
}

fn opposite(flag: &str) -> String {
    if flag == "log-with-timestamp" { "log-without-timestamp".into() } else { format!("no-{flag}") }
}

/// The flags of this file, for clap.
pub(super) fn flags() -> Vec<Arg> {
    let named = |flag: &str| Arg::new(flag.to_owned()).long(flag.to_owned());
    let switch = |flag: &str| named(flag).action(ArgAction::SetTrue);
    let mut flags = Vec::new();
    for (flag, _, variable, kind) in SETTINGS {
        if matches!(kind, ValueKind::Switch | ValueKind::Inverted) {
            let value = u8::from(matches!(kind, ValueKind::Switch));
            let mut yes = switch(flag);
            let mut no = switch(&opposite(flag)).overrides_with(flag);
            if flag == "log-with-timestamp" {
                yes = yes.alias("no-log-hide-timestamp");
                no = no.alias("log-hide-timestamp");
            }
            flags.extend([
                yes.help(format!("{variable}={value}")),
                no.help(format!("{variable}={}", 1 - value)),
            ]);
        } else {
            let flag = named(flag).value_name("VALUE").allow_negative_numbers(true).help(variable);
            flags.push(flag.value_parser(move |text: &str| kind.convert(text)));
        }
    }
    let ignored = [
        switch("gloo").conflicts_with_all(["mpi", "jsrun"]),
        switch("mpi").conflicts_with("jsrun"),
        switch("jsrun"),
        switch("disable-cache"),
        named("mpi-args").value_name("TEXT").allow_hyphen_values(true),
        named("binding-args").value_name("TEXT").allow_hyphen_values(true),
    ];
    let flags = flags.into_iter().map(|flag| flag.help_heading("Variables for the processes"));
    flags.chain(ignored.map(|flag| flag.help_heading("Accepted and ignored"))).collect()
}

/// The variables that the flags on a command line set.
pub(super) fn from_flags(matches: &ArgMatches) -> Result<Variables, String> {
    let mut variables = Variables::new();
    for (flag, _, variable, kind) in SETTINGS {
        let value = match kind {
            ValueKind::Switch | ValueKind::Inverted if matches.get_flag(flag) => Some(kind.convert("true")?),
            ValueKind::Switch | ValueKind::Inverted if matches.get_flag(&opposite(flag)) => {
                Some(kind.convert("false")?)
            }
            ValueKind::Switch | ValueKind::Inverted => None,
            _ => matches.get_one::<String>(flag).cloned(),
        };
        variables.extend(value.map(|value| (variable.into(), value.into())));
    }
    if let Some(names) = matches.get_many::<String>("network_interfaces") {
        let names: Vec<_> = names.flat_map(|names| names.split(',')).map(str::trim).collect();
        variables.push(("HOROVOD_GLOO_IFACE".into(), names[0].into()));
        variables.push(("NCCL_SOCKET_IFNAME".into(), names.join(",").into()));
    }
    Ok(variables)
}

fn describe_yaml_error(error: &serde_saphyr::Error) -> String {
    let mut cause = error.without_snippet();
    while let serde_saphyr::Error::AliasError { error, .. } = cause {
        cause = error.without_snippet();
    }
    match cause {
        serde_saphyr::Error::Budget { .. } => format!(
            "it is over a limit: {MAX_CONFIG_DEPTH} levels, and {MAX_CONFIG_NODES} values or {} MiB of text \
             with its aliases written out",
            MAX_CONFIG_BYTES >> 20
        ),
        _ => error.to_string(),
    }
}

#[derive(Default)]
pub(super) struct Config {
    pub(super) variables: Variables,
    pub(super) unknown_keys: Vec<String>,
}

pub(super) fn from_config_file(file: &Path) -> Result<Config, String> {
    parse_config(&read_text(file, MAX_CONFIG_BYTES)?)
        .map_err(|problem| format!("{}: {problem}", file.display()))
}

fn parse_config(text: &str) -> Result<Config, String> {
    // YAML forbids tabs in an indent, but editors put them there.
    let untabbed = |line: &str| {
        let (indent, rest) = line.split_at(line.len() - line.trim_start_matches([' ', '\t']).len());
        indent.replace('\t', "  ") + rest
    };
    let text: String = text.split_inclusive(['\n', '\r']).map(untabbed).collect();
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_CONFIG_DEPTH,
            max_nodes: MAX_CONFIG_NODES,
            max_total_scalar_bytes: MAX_CONFIG_BYTES,
        },
    };
    let sections: Option<BTreeMap<String, Value>> =
        serde_saphyr::from_str_with_options(&text, options).map_err(|error| describe_yaml_error(&error))?;
    let mut config = Config::default();
    for (section, content) in sections.unwrap_or_default() {
        let entries = match content {
            Value::Object(entries) => {
                entries.into_iter().map(|(key, value)| (format!("{section}.{key}"), value)).collect()
            }
            Value::Null => Vec::new(),
            _ if section == "controller" => Vec::new(),
            other => vec![(section, other)],
        };
        for (key, value) in entries {
            let Some((_, _, variable, kind)) =
                SETTINGS.iter().find(|(_, own_key, ..)| *own_key == key && !key.is_empty())
            else {
                config.unknown_keys.push(key);
                continue;
            };
            let converted = match &value {
                Value::Null => continue,
                Value::Array(_) | Value::Object(_) => Err("expected a single value".into()),
                Value::String(text) => kind.convert(text),
                other => kind.convert(&other.to_string()),
            };
            let converted = converted.map_err(|problem| format!("{key} is {value}: {problem}"))?;
            config.variables.push((variable.into(), converted.into()));
        }
    }
    Ok(config)
}
