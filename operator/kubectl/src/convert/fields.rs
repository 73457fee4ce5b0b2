//! A map whose fields are taken out as they are converted, so that none is dropped unnoticed.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::report::Report;
use crate::error::{Error, Result, refuse};

#[derive(Clone, Default)]
pub struct Fields {
    /// From the object's root. It is empty, or ends in a dot.
    pub path: String,
    pub rest: Map<String, Value>,
}

impl Fields {
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        serde_json::from_value(self.rest.remove(name).unwrap_or_default())
            .map_err(|error| Error::Refused(format!("{}{name}: {error}", self.path)))
    }

    /// For Kubernetes' own types, which would pass over a field that they do not know.
    pub fn take_whole<T: DeserializeOwned + Serialize>(&mut self, name: &str) -> Result<Option<T>> {
        let given = self.get(name).clone();
        let taken = self.take(name)?;
        if let Some(field) = lost_field(&given, &json!(taken)) {
            refuse!("{}{name} has the unknown field {field}", self.path);
        }
        Ok(taken)
    }

    pub fn take_text(&mut self, name: &str) -> Result<Option<String>> {
        self.take(name)?.map(|value| self.text(name, value)).transpose()
    }

    pub fn take_texts(&mut self, name: &str) -> Result<Vec<String>> {
        let values: Vec<Value> = self.take(name)?.unwrap_or_default();
        values.into_iter().map(|value| self.text(name, value)).collect()
    }

    /// A whole number may lack its quotes.
    fn text(&self, name: &str, value: Value) -> Result<String> {
        match value {
            Value::String(text) => Ok(text),
            Value::Number(count) if !count.is_f64() => Ok(count.to_string()),
            other => refuse!("{}{name} holds {other}, which is not a string. Put it in quotes.", self.path),
        }
    }

    /// A map that is absent is an empty one.
    pub fn child(&mut self, name: &str) -> Result<Self> {
        Ok(Self { path: format!("{}{name}.", self.path), rest: self.take(name)?.unwrap_or_default() })
    }

    pub fn children(&mut self, name: &str) -> Result<Vec<Self>> {
        let maps: Vec<_> = self.take(name)?.unwrap_or_default();
        let child = |(index, rest)| Self { path: format!("{}{name}[{index}].", self.path), rest };
        Ok(maps.into_iter().enumerate().map(child).collect())
    }

    pub fn get(&self, name: &str) -> &Value {
        self.rest.get(name).unwrap_or(&Value::Null)
    }

    /// Sets a field, unless the value is blank.
    pub fn put(&mut self, name: &str, value: impl Into<Value>) {
        let value = value.into();
        if !is_blank(&value) {
            self.rest.insert(name.into(), value);
        }
    }

    /// Drops fields whose loss changes nothing.
    pub fn ignore(&mut self, names: &[&str]) {
        self.rest.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// The names of the fields that are left, unless `kept` has the same.
    pub fn lost_beside<'a>(&'a self, kept: &'a Self) -> impl Iterator<Item = &'a str> {
        let lost = self.rest.iter().filter(|(name, value)| !is_blank(value) && kept.get(name) != *value);
        lost.map(|(name, _)| name.as_str())
    }

    /// Drops those of `harmless` with a note. Any other field that is left might change how the job runs.
    pub fn finish(self, harmless: &[&str], report: &mut Report) {
        for name in self.lost_beside(&Self::default()) {
            if harmless.contains(&name) {
                report.note(format!("Dropped {}{name}.", self.path));
            } else {
                report.obstacle(format!(
                    "{}{name} has no counterpart in a HorovodJob. Check its spelling and place, or remove it.",
                    self.path
                ));
            }
        }
    }
}

impl From<Fields> for Value {
    fn from(fields: Fields) -> Self {
        fields.rest.into()
    }
}

fn lost_field<'a>(given: &'a Value, kept: &Value) -> Option<&'a str> {
    match given {
        Value::Array(items) => items.iter().enumerate().find_map(|(at, item)| lost_field(item, &kept[at])),
        Value::Object(fields) => fields.iter().find_map(|(name, field)| match kept.get(name) {
            Some(kept) => lost_field(field, kept),
            None => (!field.is_null()).then_some(name.as_str()),
        }),
        _ => None,
    }
}

fn is_blank(value: &Value) -> bool {
    value.is_null()
        || value.as_object().is_some_and(Map::is_empty)
        || value.as_array().is_some_and(Vec::is_empty)
}
