//! `${env:NAME:-default}`, as the Collector reads it.

/// A variable's value may refer to another.
const MAX_DEPTH: usize = 8;

pub fn substitute(text: &str, lookup: &impl Fn(&str) -> Option<String>) -> Result<String, String> {
    expand(text, lookup, 0)
}

fn expand(mut text: &str, lookup: &impl Fn(&str) -> Option<String>, depth: usize) -> Result<String, String> {
    if depth > MAX_DEPTH {
        return Err("the environment variables refer to each other in a circle".into());
    }
    let mut expanded = String::new();
    while let Some((before, rest)) = text.split_once('$') {
        expanded.push_str(before);
        let Some(rest) = rest.strip_prefix('{') else {
            expanded.push('$');
            text = rest.strip_prefix('$').unwrap_or(rest);
            continue;
        };
        let (reference, rest) =
            rest.split_at(closing_brace(rest).ok_or("`${` is not closed; write `$$` for a dollar sign")?);
        text = &rest[1..];
        let reference = reference.strip_prefix("env:").unwrap_or(reference);
        let (name, default) =
            reference.split_once(":-").map_or((reference, None), |(name, default)| (name, Some(default)));
        if !is_name(name) {
            // What follows a colon may be a secret that was meant as the default.
            let name = name.split_once(':').map_or(name.into(), |(start, _)| format!("{start}:…"));
            return Err(format!(
                "`{name}` is no name of an environment variable; expected `${{env:NAME}}` or `${{env:NAME:-default}}`"
            ));
        }
        let value = lookup(name).or(default.map(String::from)).unwrap_or_else(|| {
            tracing::warn!("the configuration uses the environment variable {name}, which is not set");
            String::new()
        });
        expanded += &if value.contains("${") { expand(&value, lookup, depth + 1)? } else { value };
    }
    Ok(expanded + text)
}

fn closing_brace(text: &str) -> Option<usize> {
    let mut depth = 1;
    text.bytes().position(|byte| {
        depth += i32::from(byte == b'{') - i32::from(byte == b'}');
        depth == 0
    })
}

fn is_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn with_variables(text: &str) -> Result<String, String> {
        let variables = [("A", "1"), ("EMPTY", ""), ("VIA", "${A}"), ("LOOP", "${LOOP}")];
        substitute(text, &|name| {
            variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
        })
    }

    #[test]
    fn references_follow_the_collector() {
        for (text, expected) in [
            ("${env:A}-${A}", "1-1"),
            ("$A $$ $${A}", "$A $ ${A}"),
            ("${env:UNSET:-x:y}", "x:y"),
            ("${env:EMPTY:-x}", ""),
            ("${env:UNSET}", ""),
            ("${VIA} ${UNSET:-${A}}", "1 1"),
        ] {
            assert_eq!(with_variables(text).as_deref(), Ok(expected), "{text}");
        }
        for text in ["${1A}", "${}", "${file:/etc/passwd}", "${A", "${LOOP}"] {
            assert!(with_variables(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::config::tests::seeded())]

        #[test]
        fn escaped_text_comes_back(text in "[$}{:Aé-]{0,20}") {
            prop_assert_eq!(with_variables(&text.replace('$', "$$")), Ok(text));
        }
    }
}
