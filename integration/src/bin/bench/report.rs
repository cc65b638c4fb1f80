//! The results, as a Markdown table.

use crate::mix::Mix;
use crate::trial::Figures;

pub struct Row {
    pub mix: Mix,
    pub rate: u32,
    /// stacktap's trials come first.
    pub results: Vec<(&'static str, Vec<Figures>)>,
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// A table's first two lines.
pub fn header<T: AsRef<str>>(columns: impl IntoIterator<Item = T>) -> String {
    let cells: Vec<_> = columns.into_iter().map(|column| format!(" {} |", column.as_ref())).collect();
    format!("|{}\n|{}", cells.concat(), "---|".repeat(cells.len()))
}

/// stacktap's figure against the reference's, if there is one.
pub fn ratio_cell(figures: &[f64]) -> String {
    match figures {
        [ours, theirs] => format!("**{:.2}**", ours / theirs),
        _ => String::new(),
    }
}

pub fn print(rows: &[Row]) {
    println!(
        "| Load | Profiler | CPU, % of a core (process + eBPF) | MiB (resident + maps) | Peak MiB | Ticks reported | Of those, whole | Whole, with script frames |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    for Row { mix, rate, results } in rows {
        let load = format!("{}, {rate} Hz", mix.name());
        let mut totals = Vec::new();
        for (name, trials) in results {
            let of = |figure: fn(&Figures) -> f64| median(trials.iter().map(figure).collect());
            let (cpu, memory, peak) = (
                of(|trial| trial.process_cpu + trial.ebpf_cpu),
                of(|trial| trial.resident_mib + trial.maps_mib),
                of(|trial| trial.peak_mib),
            );
            let scripted = trials.iter().map(|trial| trial.scripted).collect::<Option<_>>();
            let scripted = scripted.map_or(String::new(), |shares| format!("{:.1}%", median(shares)));
            println!(
                "| {load} | {name} | {cpu:.2} ({:.2} + {:.2}) | {memory:.1} ({:.1} + {:.1}) | {peak:.1} | {:.1}% | {:.1}% | {scripted} |",
                of(|trial| trial.process_cpu),
                of(|trial| trial.ebpf_cpu),
                of(|trial| trial.resident_mib),
                of(|trial| trial.maps_mib),
                of(|trial| trial.reported),
                of(|trial| trial.whole),
            );
            totals.push((cpu, memory, peak));
        }
        if let [ours, theirs] = totals[..] {
            println!(
                "| {load} | **ratio** | **{:.2}** | **{:.2}** | **{:.2}** | | | |",
                ours.0 / theirs.0,
                ours.1 / theirs.1,
                ours.2 / theirs.2
            );
        }
    }
}
