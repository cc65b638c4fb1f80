//! Leads each batch through the last two stages.

use std::io;
use std::sync::Arc;

use stacktap_binary::{KernelSymbols, Symbolizer};
use stacktap_discovery::Discovery;
use stacktap_host::Host;
use stacktap_model::Profile;

use crate::aggregate::Work;
use crate::attribution::{Attributor, Counts};
use crate::files::Loan;
use crate::naming::Namer;
use crate::{Options, Statistics};

pub struct Finisher {
    namer: Namer,
    attributor: Attributor,
    /// Since the last report.
    counts: Counts,
    of_readings: u64,
    reported: u64,
}

impl Finisher {
    pub fn new(host: Host, options: &Options, discovery: Arc<Discovery>) -> io::Result<Self> {
        let namer = Namer {
            kernel: KernelSymbols::new(host, options.symbols.demangle),
            symbolizer: Symbolizer::new(options.symbols.clone())?,
            events: options.profile_events(),
            sites: Default::default(),
            hides_interpreter_frames: options.runtimes.hide_interpreter_frames,
        };
        let attributor = Attributor::new(host, discovery, options.group_by);
        Ok(Self { namer, attributor, counts: Counts::default(), of_readings: 0, reported: 0 })
    }

    /// Gives a profile for each batch.
    pub fn handle(&mut self, work: Work) -> Option<Profile> {
        let symbolizer = &mut self.namer.symbolizer;
        match work {
            Work::Learn(files) => {
                files.iter().for_each(|(file, addresses)| symbolizer.learn(&file.executable, addresses))
            }
            Work::Lend(Loan { lender, stripped }) => {
                symbolizer.lend(&lender.executable, &stripped.executable)
            }
            Work::Name(batch) => {
                let is_last = batch.is_last;
                let (others, named) = (batch.samples.len(), self.namer.profile(*batch));
                self.of_readings += (named.profile.samples.len() - others) as u64;
                let profile = self.attributor.attribute(named, is_last, &mut self.counts);
                self.reported += profile.samples.len() as u64;
                return Some(profile);
            }
        }
        None
    }

    pub fn report(&mut self, statistics: &mut Statistics) {
        let (counts, symbolizer) = (std::mem::take(&mut self.counts), &self.namer.symbolizer);
        statistics.excluded += counts.excluded;
        statistics.dropped_undecided += counts.dropped_undecided;
        statistics.taken += std::mem::take(&mut self.of_readings);
        statistics.reported = self.reported;
        statistics.symbol_tables_built = symbolizer.tables_built();
        statistics.symbol_table_hits = symbolizer.table_hits();
        statistics.symbol_table_bytes = symbolizer.cached_bytes();
    }
}
