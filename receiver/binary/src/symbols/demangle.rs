use std::fmt::{self, Write};

use stacktap_model::{FrameKind, Function, clean_text};

/// A short symbol can stand for an enormous name. Beyond this, the mangled one is kept.
const MAX_NAME_BYTES: usize = 8 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Demangle {
    /// `ns::Box<int>::put(int const&)`
    #[default]
    Full,
    /// `ns::Box::put`
    Simplified,
    Off,
}

struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_NAME_BYTES { Err(fmt::Error) } else { Ok(()) }
    }
}

impl Demangle {
    pub fn name(self, symbol: &[u8]) -> Box<str> {
        self.function(symbol, "").0.name
    }

    /// Returns the function that a symbol stands for, and the language that its mangling shows.
    pub(super) fn function(self, symbol: &[u8], suffix: &str) -> (Function, FrameKind) {
        let symbol = clean_text(symbol);
        let rust = as_rust(&symbol);
        let kind = if rust.is_some() { FrameKind::Rust } else { FrameKind::Native };
        let mut name = Bounded(String::new());
        let is_demangled = match rust {
            _ if self == Self::Off => false,
            Some(rust) => write!(name, "{rust:#}").is_ok(),
            None => symbol.starts_with("_Z") && self.write_cpp(&symbol, &mut name).is_some(),
        };
        let (name, system_name) = match self {
            _ if !is_demangled => (symbol, String::new()),
            Self::Simplified => (without_type_arguments(&name.0), symbol),
            _ => (name.0, symbol),
        };
        (
            Function { name: (name + suffix).into(), system_name: system_name.into(), ..Function::default() },
            kind,
        )
    }

    fn write_cpp(self, symbol: &str, out: &mut Bounded) -> Option<()> {
        let options = cpp_demangle::DemangleOptions::new().no_return_type();
        let options = if self == Self::Simplified { options.no_params() } else { options };
        cpp_demangle::Symbol::new(symbol).ok()?.structured_demangle(out, &options).ok()
    }
}

/// Rust's older mangling is valid C++ too; only the hash at its end tells them apart.
fn as_rust(symbol: &str) -> Option<rustc_demangle::Demangle<'_>> {
    let has_hash = || symbol.rfind("17h").is_some_and(|at| symbol.as_bytes().get(at + 19) == Some(&b'E'));
    (symbol.starts_with("_R") || (symbol.starts_with("_ZN") && has_hash()))
        .then(|| rustc_demangle::try_demangle(symbol).ok())?
}

/// Removes `<…>` after a name. Keeps `operator<<`, and the brackets of Rust's `<T as Trait>::f`.
fn without_type_arguments(name: &str) -> String {
    let mut kept = String::with_capacity(name.len());
    let (mut depth, mut previous) = (0, ' ');
    for (at, character) in name.char_indices() {
        let is_operator = || kept.trim_end_matches('<').ends_with("operator") && previous != ' ';
        let is_turbofish = || kept.ends_with("::") && !name[at..].starts_with("<impl ");
        match character {
            '<' if depth > 0 => depth += 1,
            '<' if is_operator() => kept.push('<'),
            '<' if previous.is_alphanumeric()
                || "_])".contains(previous)
                || is_turbofish()
                || kept.ends_with("< ") =>
            {
                kept.truncate(kept.trim_end_matches([':', ' ']).len());
                depth = 1;
            }
            '>' if depth > 0 && previous != '-' => depth -= 1,
            _ if depth == 0 => kept.push(character),
            _ => {}
        }
        previous = character;
    }
    if depth == 0 { kept } else { name.into() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn names(symbol: &str) -> [String; 3] {
        [Demangle::Full, Demangle::Simplified, Demangle::Off]
            .map(|mode| mode.function(symbol.as_bytes(), "").0.name.into())
    }

    #[test]
    fn cpp_has_three_forms() {
        assert_eq!(
            names("_ZN2ns3BoxIiE3putERKi"),
            ["ns::Box<int>::put(int const&)", "ns::Box::put", "_ZN2ns3BoxIiE3putERKi"]
        );
        assert_eq!(names("_ZNSolsEi")[1], "std::ostream::operator<<");
        assert_eq!(names("_ZStlsISt11char_traitsIcEERSt13basic_ostreamIcT_ES5_PKc")[1], "std::operator<<");
    }

    #[test]
    fn rust_loses_its_hash() {
        let symbol = "_ZN70_$LT$alloc..vec..Vec$LT$T$C$A$GT$$u20$as$u20$core..ops..drop..Drop$GT$4drop17h0123456789abcdefE";
        assert_eq!(names(symbol)[0], "<alloc::vec::Vec<T,A> as core::ops::drop::Drop>::drop");
        assert_eq!(names(symbol)[1], "<alloc::vec::Vec as core::ops::drop::Drop>::drop");
        let (function, kind) = Demangle::Simplified.function(b"_RINvNtC3std3mem8align_ofdE", "");
        assert_eq!(
            (&*function.name, &*function.system_name, kind),
            ("std::mem::align_of", "_RINvNtC3std3mem8align_ofdE", FrameKind::Rust)
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn any_symbol_gets_a_bounded_name(symbol in "_[ZR][NISETKPRL_0-9a-h]{0,60}") {
            for name in names(&symbol) {
                prop_assert!(name.len() <= MAX_NAME_BYTES);
            }
        }
    }
}
