//! Repeats runs in interleaved rounds, and prints each one's figures as it ends.

use std::fmt::Display;

use crate::plan::Plan;

/// A figure that does not apply to a run.
pub const ABSENT: f64 = f64::NAN;
const LABEL_WIDTH: usize = 24;
const LEAST_CELL_WIDTH: usize = 9;

/// Prints a row for each run of each variant, then medians, then the last variant over the first.
pub fn compare<V: Display, const N: usize>(
    plan: &Plan,
    title: &str,
    columns: [&str; N],
    variants: &[V],
    run: impl Fn(&V) -> [f64; N],
) {
    let print = |label: &str, cells: [String; N]| {
        let widths = columns.map(|heading| heading.len().max(LEAST_CELL_WIDTH));
        let cells = cells.iter().zip(widths).map(|(cell, width)| format!("  {cell:>width$}"));
        println!("  {label:LABEL_WIDTH$}{}", cells.collect::<String>());
    };
    println!("{title}");
    print("", columns.map(str::to_owned));
    let mut runs = vec![Vec::new(); variants.len()];
    for _ in 0..plan.rounds {
        for (variant, runs) in variants.iter().zip(&mut runs) {
            let figures = run(variant);
            print(&variant.to_string(), figures.map(show));
            runs.push(figures);
        }
    }
    let medians: Vec<[f64; N]> = runs.iter().map(|runs| medians(runs)).collect();
    for (variant, figures) in variants.iter().zip(&medians).filter(|_| plan.rounds > 1) {
        print(&format!("median: {variant}"), figures.map(show));
    }
    if let [first, .., last] = medians[..] {
        print("last / first", std::array::from_fn(|column| show(last[column] / first[column])));
    }
}

fn medians<const N: usize>(runs: &[[f64; N]]) -> [f64; N] {
    std::array::from_fn(|column| {
        let [median] = quantiles(runs.iter().map(|run| run[column]).collect(), [0.5]);
        median
    })
}

/// Interpolates between neighbouring samples.
pub fn quantiles<const N: usize>(mut samples: Vec<f64>, shares: [f64; N]) -> [f64; N] {
    samples.sort_by(f64::total_cmp);
    let last = samples.len().checked_sub(1).expect("a run takes at least one sample");
    shares.map(|share| {
        let rank = share * last as f64;
        let [below, above] = [rank.floor(), rank.ceil()].map(|rank| samples[rank as usize]);
        below + (above - below) * rank.fract()
    })
}

fn show(figure: f64) -> String {
    if !figure.is_finite() {
        "-".to_owned()
    } else if figure >= 100.0 || figure.fract() == 0.0 {
        format!("{figure:.0}")
    } else {
        format!("{figure:.2}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_interpolate() {
        assert_eq!(quantiles(vec![4.0, 1.0, 2.0, 3.0], [0.0, 0.5, 1.0]), [1.0, 2.5, 4.0]);
        assert_eq!(quantiles(vec![7.0], [0.99]), [7.0]);
    }

    #[test]
    fn each_column_has_its_own_median() {
        let runs = [[1.0, 30.0, ABSENT], [9.0, 10.0, ABSENT], [2.0, 20.5, ABSENT]];
        assert_eq!(medians(&runs).map(show), ["2", "20.50", "-"]);
    }
}
