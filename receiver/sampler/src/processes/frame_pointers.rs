//! Whether the code that a process generates keeps frame pointers, as far as its samples have shown.

use stacktap_binary::unwind::Rule;

/// After this many frames that keep one, the kernel side follows them alone.
const TRUSTED_SCORE: i8 = 16;
/// A frame without one counts as this many against, since a walk by the frame pointer would skip its caller.
const FRAMELESS_WEIGHT: i8 = 8;

#[derive(Clone, Copy, Default)]
pub struct FramePointers {
    score: i8,
}

impl FramePointers {
    pub fn are_kept(self) -> bool {
        self.score >= TRUSTED_SCORE
    }

    /// For a frame whose inferred rule leads to no code, although its frame pointer does. The rules of the frames
    /// that seemed to lack one are then in doubt too.
    pub fn note_refuted_rule(&mut self) -> Rule {
        self.score = self.score.max(0).saturating_add(FRAMELESS_WEIGHT);
        Rule::GuessFramePointer
    }

    /// Takes note of a frame's inferred rule, and returns the rule to step by.
    pub fn judge(&mut self, inferred: Rule) -> Rule {
        let (change, rule) = match inferred {
            Rule::Frame(frame) if frame.keeps_frame_pointer() => (1, inferred),
            Rule::Frame(_) => (-FRAMELESS_WEIGHT, inferred),
            Rule::Unknown if self.score < 0 => (0, Rule::Unknown),
            Rule::Unknown | Rule::GuessFramePointer => (1, Rule::GuessFramePointer),
            _ => (0, inferred),
        };
        self.score = self.score.saturating_add(change);
        rule
    }
}

#[cfg(test)]
mod tests {
    use stacktap_binary::unwind::infer_rows;

    use super::*;

    #[test]
    fn frame_pointers_are_guessed_only_where_no_frame_has_lacked_one() {
        // push %rbp; mov %rsp,%rbp; pop %rbp; ret
        let rule_at = |at| infer_rows(&[0x55, 0x48, 0x89, 0xe5, 0x5d, 0xc3], 0, at..at + 1)[0].rule;
        let (framed, frameless, mut seen) = (rule_at(4), rule_at(0), FramePointers::default());
        assert_eq!(seen.judge(Rule::Unknown), Rule::GuessFramePointer);
        assert_eq!([seen.judge(frameless), seen.judge(Rule::Unknown)], [frameless, Rule::Unknown]);
        let needed =
            std::iter::repeat_with(|| (seen.judge(framed), seen.are_kept())).position(|(_, kept)| kept);
        assert_eq!(needed, Some(22));
    }
}
