//! Names that the API server takes for a job.

const MAX_LENGTH: usize = 45;
pub const RULE: &str =
    "A job's name has at most 45 lower-case letters, digits and hyphens, and starts with a letter.";

/// The nearest name that follows the rule.
pub fn for_job(text: &str) -> String {
    let plain = text.to_ascii_lowercase().replace(|each: char| !each.is_ascii_alphanumeric(), "-");
    let plain = plain.trim_start_matches('-');
    let mut name = if plain.starts_with(char::is_alphabetic) { plain.into() } else { format!("job-{plain}") };
    name.truncate(MAX_LENGTH);
    name.trim_end_matches('-').into()
}
