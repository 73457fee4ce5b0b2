use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;

/// A variable whose value cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name} must be {expected}, not {value:?}")]
pub struct InvalidVariable {
    /// The variable.
    pub name: String,
    /// What it accepts, as the words that follow "must be".
    pub expected: String,
    /// What it holds.
    pub value: String,
}

type Parsed<T> = Result<Option<T>, InvalidVariable>;

/// A copy of environment variables. Its getters ignore blanks around a value, and give `None` for a
/// variable that is unset or empty.
#[derive(Clone, Debug, Default)]
pub struct Environment(HashMap<OsString, OsString>);

impl<Name: Into<OsString>, Value: Into<OsString>> FromIterator<(Name, Value)> for Environment {
    fn from_iter<T: IntoIterator<Item = (Name, Value)>>(variables: T) -> Self {
        Self(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl Environment {
    /// This process's variables, as they are now.
    pub fn of_process() -> Self {
        std::env::vars_os().collect()
    }

    /// The value as text.
    pub fn text(&self, name: &str) -> Option<String> {
        Some(self.0.get(OsStr::new(name))?.to_string_lossy().trim().to_owned())
            .filter(|text| !text.is_empty())
    }

    /// The value as a path, byte for byte.
    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.0.get(OsStr::new(name)).filter(|value| !value.is_empty()).map(PathBuf::from)
    }

    /// The value as `parse` reads it. `expected` describes the values for which `parse` gives `Some`.
    pub fn parse<T>(&self, name: &str, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Parsed<T> {
        let Some(value) = self.text(name) else { return Ok(None) };
        match parse(&value) {
            Some(parsed) => Ok(Some(parsed)),
            None => Err(InvalidVariable { name: name.into(), expected: expected.into(), value }),
        }
    }

    /// The value as a switch. An empty variable is off, also where the default is on.
    pub fn flag(&self, name: &str) -> Parsed<bool> {
        let expected = "1, true, yes or on, or else 0, false, no or off";
        let flag = self.parse(name, expected, |text| match text.to_ascii_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Some(true),
            "0" | "false" | "no" | "off" => Some(false),
            _ => None,
        })?;
        Ok(flag.or(self.0.contains_key(OsStr::new(name)).then_some(false)))
    }

    /// The value as a whole number from 0 up.
    pub fn count(&self, name: &str) -> Parsed<usize> {
        self.parse(name, "a whole number", |text| text.parse().ok())
    }

    /// The value as a number of seconds, which may have a fraction.
    pub fn seconds(&self, name: &str) -> Parsed<Duration> {
        self.parse(name, "a number from 0 up", |text| Duration::try_from_secs_f64(text.parse().ok()?).ok())
    }

    /// The choice that the value names, in any letter case.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Parsed<T> {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        let expected = match names.split_last() {
            Some((last, others @ [_, ..])) => format!("{} or {last}", others.join(", ")),
            _ => names.concat(),
        };
        self.parse(name, &expected, |text| {
            choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, choice)| *choice)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holding(value: &str) -> Environment {
        [("NAME", value)].into_iter().collect()
    }

    #[test]
    fn blanks_and_letter_case_do_not_matter() {
        assert_eq!(holding(" True\r").flag("NAME"), Ok(Some(true)));
        assert_eq!(holding("\t7 ").count("NAME"), Ok(Some(7)));
        assert_eq!(holding("0.5\n").seconds("NAME"), Ok(Some(Duration::from_millis(500))));
        assert_eq!(holding(" Ring").choice("NAME", &[("tree", 1), ("ring", 2)]), Ok(Some(2)));
    }

    #[test]
    fn an_empty_variable_is_unset_but_for_a_switch_which_it_turns_off() {
        assert_eq!(holding(" ").count("NAME"), Ok(None));
        assert_eq!(holding("").flag("NAME"), Ok(Some(false)));
        assert_eq!(holding("").flag("OTHER"), Ok(None));
    }

    #[test]
    fn an_error_names_the_variable_its_choices_and_its_value() {
        let error = holding("star").choice("NAME", &[("chain", 0), ("tree", 1), ("ring", 2)]).unwrap_err();
        assert_eq!(error.to_string(), r#"NAME must be chain, tree or ring, not "star""#);
        assert!(holding("-1").seconds("NAME").is_err());
    }
}
