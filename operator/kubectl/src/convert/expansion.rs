//! Kubernetes' `$(NAME)`, in a container's `command`, `args` and `env`.
//!
//! Expanded text is what the process gets, except for references whose values only a running pod knows.
//! Those stay in it, with [`DEFERRED`] for their dollar sign.

use crate::error::{Result, refuse};

/// No argument or variable can hold this character.
pub const DEFERRED: char = '\0';
/// Values that refer to each other can double in size with each line.
const MAX_EXPANDED_BYTES: usize = 8 << 20;

/// How much text the references of one input have stood for so far.
#[derive(Default)]
pub struct Budget {
    used_bytes: usize,
}

pub enum Lookup<'a> {
    Known(&'a str),
    Deferred,
    Undefined,
}

/// One pass, so nothing that a value brings in is expanded again.
pub fn expand<'a>(text: &str, lookup: impl Fn(&str) -> Lookup<'a>, budget: &mut Budget) -> Result<String> {
    if text.contains(DEFERRED) {
        refuse!("the launcher's command or environment holds a NUL character");
    }
    let (mut expanded, mut rest) = (String::new(), text);
    let mut has_closer = true;
    while let Some((before, after)) = rest.split_once('$') {
        expanded += before;
        let opened = after.strip_prefix('(').filter(|_| has_closer);
        let Some((name, tail)) = opened.and_then(|inside| inside.split_once(')')) else {
            // Once a search for the closer has failed, later ones would too, in quadratic time.
            has_closer &= opened.is_none();
            expanded.push('$');
            rest = after.strip_prefix('$').unwrap_or(after);
            continue;
        };
        match lookup(name) {
            Lookup::Known(value) => {
                budget.used_bytes += value.len();
                if budget.used_bytes > MAX_EXPANDED_BYTES {
                    refuse!("$({name}) takes expansion over the limit of {} MiB", MAX_EXPANDED_BYTES >> 20);
                }
                expanded += value;
            }
            Lookup::Deferred => expanded += &reference(name),
            Lookup::Undefined => expanded += &format!("$({name})"),
        }
        rest = tail;
    }
    Ok(expanded + rest)
}

pub fn reference(name: &str) -> String {
    format!("{DEFERRED}({name})")
}

/// The names of the references that are left in expanded text.
pub fn references(expanded: &str) -> impl Iterator<Item = &str> {
    expanded.split(DEFERRED).skip(1).filter_map(|rest| Some(rest.strip_prefix('(')?.split_once(')')?.0))
}

/// What a manifest must say for Kubernetes to give the process this text.
pub fn escape(expanded: &str) -> String {
    let mut escaped = String::new();
    let mut characters = expanded.chars().peekable();
    while let Some(character) = characters.next() {
        if character == '$' && matches!(characters.peek(), Some(&('$' | '(' | DEFERRED))) {
            escaped.push('$');
        }
        escaped.push(if character == DEFERRED { '$' } else { character });
    }
    escaped
}

/// For a message.
pub fn show(expanded: &str) -> String {
    expanded.replace(DEFERRED, "$")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(text: &str) -> String {
        let lookup = |name: &str| match name {
            "A" => Lookup::Known("1"),
            "TRAP" => Lookup::Known("$(A)$"),
            "LATER" => Lookup::Deferred,
            _ => Lookup::Undefined,
        };
        expand(text, lookup, &mut Budget::default()).unwrap()
    }

    #[test]
    fn references_expand_as_in_a_kubelet() {
        for (text, expected) in [
            ("é$(A)-$(A)", "é1-1"),
            ("$$(A) $$$(A) $$$$(A)", "$(A) $1 $$(A)"),
            ("$A ${A} $$ $é $", "$A ${A} $ $é $"),
            ("$(B) $() $(B$$)", "$(B) $() $(B$$)"),
            ("$(B$(A)) $(A))", "$(B$(A)) 1)"),
            ("$(A $$ $(", "$(A $ $("),
            ("$(TRAP)(A)", "$(A)$(A)"),
        ] {
            assert_eq!(expanded(text), expected);
        }
    }

    #[test]
    fn escaped_text_is_not_expanded_again() {
        let pieces = ["", "$", "(", ")", "A", "$(TRAP)", "$(LATER)"];
        for number in 0..pieces.len().pow(5) {
            let piece = |place| pieces[number / pieces.len().pow(place) % pieces.len()];
            let once = expanded(&(0..5).map(piece).collect::<String>());
            assert_eq!(expanded(&escape(&once)), once);
        }
    }
}
