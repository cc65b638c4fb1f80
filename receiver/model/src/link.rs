use hex::FromHex;

/// The span that a thread was in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Link {
    /// All zero where a program gives only the span.
    pub trace_id: [u8; 16],
    pub span_id: [u8; 8],
}

impl Link {
    /// The labels that carry a link where a format has no place for one, as in Go's profiles.
    pub const TRACE_LABEL: &str = "trace_id";
    pub const SPAN_LABEL: &str = "span_id";

    /// `None` unless the lengths are right and there is a span. The trace id may be empty.
    pub fn new(trace_id: &[u8], span_id: &[u8]) -> Option<Self> {
        let trace_id = if trace_id.is_empty() { [0; 16] } else { trace_id.try_into().ok()? };
        Some(Self { trace_id, span_id: span_id.try_into().ok()? }).filter(|link| link.span_id != [0; 8])
    }

    /// The same, of ids in hexadecimal.
    pub fn from_hex(trace_id: &[u8], span_id: &[u8]) -> Option<Self> {
        let trace_id = if trace_id.is_empty() { [0; 16] } else { FromHex::from_hex(trace_id).ok()? };
        Self::new(&trace_id, &<[u8; 8]>::from_hex(span_id).ok()?)
    }

    pub fn trace_hex(&self) -> Option<String> {
        (self.trace_id != [0; 16]).then(|| hex::encode(self.trace_id))
    }

    pub fn span_hex(&self) -> String {
        hex::encode(self.span_id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_ids_make_a_link() {
        let (trace, span) = ("0af7651916cd43dd8448eb211c80319c", "00f067aa0ba902b7");
        let parse = |trace: &str, span: &str| Link::from_hex(trace.as_bytes(), span.as_bytes());
        let link = parse(&trace.to_uppercase(), span).unwrap();
        assert_eq!((link.trace_hex().unwrap(), link.span_hex()), (trace.into(), span.into()));
        assert_eq!(parse("", span).map(|link| link.trace_hex()), Some(None));
        for (trace, span) in [
            (trace, ""),
            (trace, "0000000000000000"),
            (trace, "+0f067aa0ba902b7"),
            (trace, "00f067aa0ba902b70"),
            (span, span),
        ] {
            assert_eq!(parse(trace, span), None, "{trace} {span}");
        }
    }
}
