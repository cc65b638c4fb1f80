use proptest::prelude::*;

use super::{encode, read};
use crate::reading::Builder;
use crate::testing::{self, Detail, totals};

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn a_written_profile_reads_back(profile in testing::mixed_profiles()) {
        let profile = testing::with_start_lines(profile);
        prop_assert_eq!(totals(&testing::read("p.otlp", &encode(&profile)), Detail::All), totals(&profile, Detail::All));
    }
}

#[test]
fn fuzz_otlp() {
    let seed = encode(&testing::example());
    stacktap_fuzz::run("otlp", &[seed], |bytes| read(bytes, &mut Builder::default()).is_ok());
}
