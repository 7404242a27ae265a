//! A million points are exported in bounded memory. The test has its own binary, since it reads the process's peak.

#![cfg(target_os = "linux")]

use raphson::{Export, Problem, Quantities, Results};

#[test]
fn million_points_take_under_a_gibibyte_in_every_format() {
    let source =
        "domain x in [0, 1], y in [0, 1]; field u; lap(u) = 0; u = x*y on boundary; method { grid = [1000, 1000] }";
    let problem = Problem::parse(source).unwrap();
    let solution = raphson::solve(&problem).unwrap();
    let quantities = Quantities::new(&problem, &["grad(u)"]).unwrap();
    let results = Results { solutions: &[(None, &solution)], quantities: &quantities, points: None };
    let directory = tempfile::tempdir().unwrap();
    for name in ["u.csv", "u.npz", "u.vtu"] {
        let path = directory.path().join(name);
        Export::new(&path, 1).unwrap().write(&results).unwrap();
        // Five columns of eight bytes.
        assert!(path.metadata().unwrap().len() > 5 * 8 * 1_000_000);
    }
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak_kibibytes = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1).unwrap();
    assert!(peak_kibibytes.parse::<usize>().unwrap() < 1 << 20, "{peak_kibibytes} KiB");
}
