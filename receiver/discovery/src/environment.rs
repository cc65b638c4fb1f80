//! The few variables that are kept from a process's environment.

use std::ffi::CStr;

use percent_encoding::percent_decode_str;

use crate::selection::{Pairs, Selection, bounded};

pub(crate) const SERVICE_KEYS: [&str; 3] = ["service.name", "service.namespace", "service.version"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Environment {
    /// In the order of [`SERVICE_KEYS`].
    pub(crate) service: [Option<Box<str>>; 3],
    pub(crate) variables: Pairs,
}

impl Environment {
    /// `block` is `NAME=value` entries, each ending in NUL.
    pub(crate) fn parse(block: &[u8], selection: &Selection) -> Self {
        // This runs for each new process, and most have none of the wanted variables.
        let (mut rest, mut variables) = (block, Vec::new());
        while !rest.is_empty() {
            let entry = CStr::from_bytes_until_nul(rest).map_or(rest, CStr::to_bytes);
            rest = rest.get(entry.len() + 1..).unwrap_or_default();
            if (entry.starts_with(b"OTEL_") || !selection.is_empty())
                && let Some(end) = entry.iter().position(|&byte| byte == b'=')
                && let Ok(name) = str::from_utf8(&entry[..end])
            {
                variables.push((name, &entry[end + 1..]));
            }
        }
        let variable = |wanted| {
            variables.iter().find(|&&(name, _)| name == wanted).map(|&(_, value)| value.trim_ascii())
        };
        let resource = variable("OTEL_RESOURCE_ATTRIBUTES")
            .and_then(|list| key_value_list(str::from_utf8(list).ok()?))
            .unwrap_or_default();
        let mut service = SERVICE_KEYS.map(|wanted| {
            resource
                .iter()
                .rfind(|(key, value)| key == wanted && !value.is_empty())
                .map(|(_, value)| bounded(value))
        });
        service[0] =
            variable("OTEL_SERVICE_NAME").filter(|name| !name.is_empty()).map(bounded).or(service[0].take());
        Self { service, variables: selection.keep(variables) }
    }
}

/// Parses OpenTelemetry's percent-encoded `key=value,key=value`. One bad pair makes the whole list invalid.
pub fn key_value_list(text: &str) -> Option<Vec<(String, String)>> {
    let decode = |text: &str| Some(percent_decode_str(text.trim()).decode_utf8().ok()?.into_owned());
    let pair = |pair: &str| {
        let (key, value) = pair.split_once('=').filter(|(key, _)| !key.trim().is_empty())?;
        Some((decode(key)?, decode(value)?))
    };
    text.split(',').filter(|pair| !pair.trim().is_empty()).map(pair).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse(block: &[u8]) -> Environment {
        Environment::parse(block, &Selection::new("", &["REGION*".into()], &[], &[]))
    }

    #[test]
    fn only_the_service_and_chosen_variables_are_kept() {
        let found = parse(b"SECRET=x\0OTEL_RESOURCE_ATTRIBUTES=service.name=a, service.version=1%2C2,token=x\0OTEL_SERVICE_NAME=b\0REGION=eu\0");
        assert_eq!(found.service, [Some("b".into()), None, Some("1,2".into())]);
        assert_eq!((found.variables.get("REGION"), found.variables.get("SECRET")), (Some("eu"), None));
        assert_eq!(
            parse(b"OTEL_SERVICE_NAME=\0OTEL_RESOURCE_ATTRIBUTES=service.name=a\0").service[0],
            Some("a".into())
        );
        assert_eq!(parse(b"OTEL_RESOURCE_ATTRIBUTES=service.name=a,broken\0"), Environment::default());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_name_is_bounded_and_printable(name in prop::collection::vec(any::<u8>(), 0..6000)) {
            let [name, ..] = parse(&[b"OTEL_SERVICE_NAME=", &name[..]].concat()).service;
            prop_assert!(name.is_none_or(|name| name.len() <= 2048 && !name.contains(char::is_control)));
        }
    }

    #[test]
    fn fuzz_environments() {
        let seed =
            "OTEL_SERVICE_NAME= a \0OTEL_RESOURCE_ATTRIBUTES=service.version=%31,b=c\0SHOP_A=1\0SECRET=2\0";
        let selection = Selection::new("", &["SHOP_*".into()], &[], &[]);
        stacktap_fuzz::run("environments", &[seed], |block| {
            let Environment { service, variables } = Environment::parse(block, &selection);
            assert_eq!(variables.get("SECRET"), None);
            service.iter().any(Option::is_some)
        });
    }
}
