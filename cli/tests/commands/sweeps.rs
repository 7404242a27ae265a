//! `--outputs`, `--gradient` and `--sample`.

use crate::harness::{ROD, TestDirectory};

/// With [`ROD`], `peak` is `k/8` and `mean` is `k/12`.
const OUTPUTS: &str = "output peak = maximum(u)\noutput mean = integral(u)\n";

fn parse_rows(csv: &str) -> Vec<Vec<f64>> {
    csv.lines().skip(1).map(|line| line.split(',').map(|cell| cell.parse().unwrap()).collect()).collect()
}

fn assert_close(actual: &[f64], expected: &[f64]) {
    let is_close = actual.iter().zip(expected).all(|(actual, expected)| (actual - expected).abs() < 1e-6);
    assert!(is_close && actual.len() == expected.len(), "expected {expected:?}, got {actual:?}");
}

#[test]
fn a_sampled_sweep_writes_a_row_per_task_across_batches() {
    let directory = TestDirectory::with_files(&[("p.pde", &format!("{ROD}{OUTPUTS}"))]);
    let arguments = "solve p.pde --sample 30 --seed 3 --gradient --outputs";
    let report = directory.run_json(&format!("{arguments} o.csv --threads 1"));
    let csv = directory.read_text("o.csv");
    assert!(csv.starts_with("task,k,peak,mean,d(peak)/d(k),d(mean)/d(k),error_estimate,converged\n0,"), "{csv}");
    let rows = parse_rows(&csv);
    assert_eq!([rows.len(), report["tasks"].as_array().unwrap().len()], [30, 30]);
    for (index, row) in rows.iter().enumerate() {
        let k = row[1];
        assert_close(row, &[index as f64, k.clamp(1.0, 4.0), k / 8.0, k / 12.0, 0.125, 1.0 / 12.0, 0.0, 1.0]);
        let task = &report["tasks"][index];
        let from_json =
            [&task["outputs"]["mean"], &task["gradients"]["peak"]["k"]].map(|value| value.as_f64().unwrap());
        assert_close(&from_json, &[k / 12.0, 0.125]);
    }
    directory.run_successfully(&format!("{arguments} other.csv --threads 2"));
    assert_eq!(directory.read_text("other.csv"), csv);

    directory.run_successfully(&format!("{arguments} o.npz"));
    let archive = zip::ZipArchive::new(std::fs::File::open(directory.path("o.npz")).unwrap()).unwrap();
    assert!(archive.file_names().any(|name| name.unwrap() == "d(peak)/d(k).npy"));
    assert!(directory.run_successfully("solve p.pde").stderr.contains("peak = 0.2"));
}

#[test]
fn a_task_with_no_result_keeps_its_row() {
    let source = format!("{ROD}param c = 0.5\noutput probe = u at x = c\n");
    let directory = TestDirectory::with_files(&[("p.pde", &source), ("c.csv", "k,c\n2,7\n2,0.5\n")]);
    let output = directory.run("solve p.pde --tasks c.csv --outputs o.csv");
    assert!(output.exit_code == 1 && output.stderr.contains("x = 7 is outside the domain"), "{output:?}");
    let rows = parse_rows(&directory.read_text("o.csv"));
    assert!(rows[0][3].is_nan() && rows[0][5] == 0.0, "{rows:?}");
    assert_close(&rows[1], &[1.0, 2.0, 0.5, 0.25, 0.0, 1.0]);

    let before = directory.read_text("o.csv");
    directory.assert_rejected("solve p.pde --set c=7 --outputs o.csv", "outside the domain");
    assert_eq!(directory.read_text("o.csv"), before);
}

/// The best fit of `f*x*(1 - x)/(2*k)` to noisy observations is linear in `f`.
#[test]
fn gradient_of_a_fitted_unknown() {
    let source = "domain x in [0, 1]; field u; unknown k = 1; param f = 2
        -k*u_xx = f; u = 0 on boundary; observe u from \"u.csv\"; output conductivity = k";
    let directory = TestDirectory::with_files(&[("p.pde", source), ("u.csv", "x,u\n0.2,0.081\n0.5,0.123\n")]);
    let report = directory.run_json("solve p.pde --gradient");
    let slope = (0.08 * 0.08 + 0.125 * 0.125) / (0.08 * 0.081 + 0.125 * 0.123);
    let actual = [&report["outputs"]["conductivity"], &report["gradients"]["conductivity"]["f"]];
    assert_close(&actual.map(|value| value.as_f64().unwrap()), &[2.0 * slope, slope]);
}

#[test]
fn invalid_requests_are_rejected() {
    let directory = TestDirectory::with_files(&[]);
    directory.assert_rejected("solve rod.pde --gradient", "has no `output`");
    directory.assert_rejected("solve rod.pde --sample 3 --set k=1", "no param to sample");
    directory.assert_rejected("solve rod.pde --sample 3 --tasks mid.csv", "cannot be used with");
    directory.assert_rejected("solve rod.pde --outputs o.vtu", "`.csv` or `.npz`");
}
