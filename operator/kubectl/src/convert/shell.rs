//! Finds the commands and words of a shell script, with their places, so that one can be cut out and
//! the rest left exactly as it is. `shlex` unquotes words, but knows no places and no operators.

use std::ops::Range;

use super::expansion::{self, DEFERRED};
use crate::error::{Result, refuse};

#[derive(Clone, Default)]
pub struct Word {
    /// As the script has it.
    pub raw: String,
    /// Without its quotes.
    pub text: String,
    pub span: Range<usize>,
    /// Whether only a shell can tell what it means.
    pub expands: bool,
    /// Whether it holds a `>` that redirects output.
    pub redirects: bool,
}

impl Word {
    /// An argument that no shell reads.
    pub fn literal(text: &str) -> Self {
        Self { raw: text.into(), text: text.into(), ..Self::default() }
    }

    /// Whether its value can be told without running anything.
    pub fn is_known(&self) -> bool {
        !self.expands && !self.text.contains(DEFERRED)
    }
}

/// The words as a message shows them.
pub fn line(words: &[Word]) -> String {
    words.iter().map(|word| word.raw.as_str()).collect::<Vec<_>>().join(" ")
}

/// The names in each `$NAME` and `${NAME}`, quoted or not.
pub fn variables(script: &str) -> impl Iterator<Item = &str> {
    let names = script.split('$').skip(1).filter_map(|rest| identifiers(rest.trim_start_matches('{')).next());
    names.filter(|name| name.starts_with(|first: char| !first.is_ascii_digit()))
}

/// What lies between the characters that no variable's name has.
pub fn identifiers(script: &str) -> impl Iterator<Item = &str> {
    script.split(|each: char| !each.is_ascii_alphanumeric() && each != '_')
}

pub fn assignment(word: &str) -> Option<(&str, &str)> {
    word.split_once('=').filter(|(name, _)| !name.is_empty() && identifiers(name).count() == 1)
}

pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The words of each simple command.
pub fn commands(script: &str) -> Result<Vec<Vec<Word>>> {
    let (bytes, mut at) = (script.as_bytes(), 0);
    let (mut commands, mut words) = (Vec::new(), Vec::new());
    while let Some(byte) = bytes.get(at) {
        match byte {
            b' ' | b'\t' | b'\r' => at += 1,
            b'\\' if bytes.get(at + 1) == Some(&b'\n') => at += 2,
            b'#' => at += script[at..].find('\n').unwrap_or(script.len() - at),
            b'&' if bytes.get(at + 1) == Some(&b'>') => at += 1,
            b'\n' | b';' | b'&' | b'|' | b'(' | b')' => {
                commands.push(std::mem::take(&mut words));
                at += 1;
            }
            _ => {
                let word = word(script, at)?;
                at = word.span.end;
                words.push(word);
            }
        }
    }
    commands.push(words);
    commands.retain(|words| !words.is_empty());
    Ok(commands)
}

fn word(script: &str, start: usize) -> Result<Word> {
    // What closes each quote or substitution that is open.
    let mut closers = Vec::new();
    let (mut end, mut expands, mut redirects) = (script.len(), false, false);
    let mut characters = script[start..].char_indices().peekable();
    while let Some((offset, character)) = characters.next() {
        match (closers.last(), character) {
            (Some(closer), _) if *closer == character => _ = closers.pop(),
            (Some('\''), _) => {}
            (_, '\\') => _ = characters.next(),
            (_, '$' | '`' | DEFERRED) => {
                expands = true;
                let opener = characters.next_if(|(_, next)| character != '`' && matches!(next, '(' | '{'));
                closers.extend(match opener {
                    Some((_, '(')) => Some(')'),
                    Some(_) => Some('}'),
                    None => (character == '`').then_some('`'),
                });
            }
            (Some('"'), _) => {}
            (_, '"' | '\'') => closers.push(character),
            (Some(_), '(') => closers.push(')'),
            (None, ' ' | '\t' | '\r' | '\n' | ';' | '&' | '|' | '(' | ')') => {
                end = start + offset;
                break;
            }
            (None, '>') => {
                expands = true;
                redirects = true;
                characters.next_if(|(_, next)| *next == '&');
            }
            (None, '*' | '?' | '[' | '{' | '~' | '<') => expands = true,
            _ => {}
        }
    }
    let raw = &script[start..end];
    if !closers.is_empty() {
        refuse!(
            "a script has an open quote or bracket in: {}",
            expansion::show(raw.lines().next().unwrap_or_default())
        );
    }
    let text = shlex::split(raw).map_or_else(|| raw.into(), |parts| parts.join(" "));
    Ok(Word { raw: raw.into(), text, span: start..end, expands, redirects })
}
