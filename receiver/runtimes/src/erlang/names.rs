//! Writes the name of a function as its language prints it.

const ELIXIR_PREFIX: &str = "Elixir.";
const ERLANG_RESERVED_WORDS: &str = "after and andalso band begin bnot bor bsl bsr bxor case catch cond div else \
    end fun if let maybe not of or orelse receive rem try when xor";
const ELIXIR_OPERATOR_SIGNS: &str = "!&*+-./<=>@\\^|~";

pub(super) fn function_name(module: &str, function: &str, arity: u8) -> String {
    let Some(alias) = module.strip_prefix(ELIXIR_PREFIX) else {
        return format!("{}:{}/{arity}", erlang_atom(module), erlang_atom(function));
    };
    match enclosing_function(function) {
        Some((outer, its_arity)) => {
            format!("anonymous fn/{arity} in {alias}.{}/{its_arity}", elixir_call(outer))
        }
        None => format!("{alias}.{}/{arity}", elixir_call(function)),
    }
}

/// The compiler calls the first fun of `total/1` `-total/1-fun-0-`.
fn enclosing_function(function: &str) -> Option<(&str, &str)> {
    let (name, rest) = function.strip_prefix('-')?.rsplit_once('/')?;
    let [arity, _kind, _number, ""] = rest.split('-').collect::<Vec<_>>()[..] else { return None };
    Some((name, arity))
}

fn erlang_atom(text: &str) -> String {
    let is_plain = text.starts_with(char::is_lowercase)
        && text.chars().all(|sign| sign <= 'ÿ' && (sign.is_alphanumeric() || "_@".contains(sign)))
        && !ERLANG_RESERVED_WORDS.split(' ').any(|word| word == text);
    if is_plain { text.into() } else { quoted(text, '\'') }
}

fn elixir_call(text: &str) -> String {
    let stem = text.strip_suffix(['?', '!']).unwrap_or(text);
    let is_identifier = stem
        .starts_with(|first: char| first == '_' || (first.is_alphabetic() && !first.is_uppercase()))
        && stem.chars().all(|sign| sign.is_alphanumeric() || sign == '_');
    let is_operator = !text.is_empty() && text.chars().all(|sign| ELIXIR_OPERATOR_SIGNS.contains(sign));
    if is_identifier || is_operator { text.into() } else { quoted(text, '"') }
}

fn quoted(text: &str, quote: char) -> String {
    format!("{quote}{}{quote}", text.replace('\\', r"\\").replace(quote, &format!(r"\{quote}")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_language_has_its_own_way() {
        for (module, function, expected) in [
            ("cart", "price", "cart:price/2"),
            ("cart", "-total/1-fun-0-", "cart:'-total/1-fun-0-'/2"),
            ("OTP-PUB-KEY", "end", "'OTP-PUB-KEY':'end'/2"),
            ("größe", "it's", r"größe:'it\'s'/2"),
            ("Elixir.Shop.Cart", "empty?", "Shop.Cart.empty?/2"),
            ("Elixir.Shop.Cart", "-total/1-fun-0-", "anonymous fn/2 in Shop.Cart.total/1"),
            ("Elixir.Shop.Cart", "-//2-fun-3-", "anonymous fn/2 in Shop.Cart.//2"),
            ("Elixir.Enum", "-reduce/3-lists^foldl/2-0-", r#"Enum."-reduce/3-lists^foldl/2-0-"/2"#),
            ("Elixir.CartTest", "test a price", r#"CartTest."test a price"/2"#),
        ] {
            assert_eq!(function_name(module, function, 2), expected);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn different_erlang_functions_have_different_names(names: [(u8, u8); 2]) {
            let text = |bits: u8| String::from_iter((0..4).map(|at| ["a", ":", "'", "\\"][usize::from(bits >> (2 * at) & 3)]));
            let [one, other] = names.map(|(module, function)| function_name(&text(module), &text(function), 0));
            prop_assert_eq!(one == other, names[0] == names[1]);
        }
    }
}
