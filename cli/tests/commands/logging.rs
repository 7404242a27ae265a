//! `--verbose`.

use crate::harness::{Output, TestDirectory, assert_table};

/// The level and the target of each line of the log.
fn parse_log(output: &Output) -> Vec<[&str; 2]> {
    let fields = output.stderr.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let events = fields.filter(|fields| matches!(fields.get(1), Some(&("DEBUG" | "TRACE"))));
    events.map(|fields| [fields[1], fields[2]]).collect()
}

#[test]
fn verbosity_selects_the_level_and_leaves_standard_output_unchanged() {
    let directory = TestDirectory::with_files(&[]);
    let quiet = directory.run_successfully("solve rod.pde --at mid.csv");
    assert!(parse_log(&quiet).is_empty(), "{quiet:?}");
    for (arguments, expects_trace) in [
        ("solve rod.pde --at mid.csv -v", false),
        ("--verbose solve rod.pde --at mid.csv", false),
        ("solve rod.pde --at mid.csv -vv", true),
    ] {
        let output = directory.run_successfully(arguments);
        let has_level = |expected| parse_log(&output).iter().any(|&[level, _]| level == expected);
        assert!(has_level("DEBUG") && has_level("TRACE") == expects_trace, "{output:?}");
        assert_eq!(output.stdout, quiet.stdout);
    }
    assert_eq!(directory.run_json("solve rod.pde -vv")["converged"], true);
}

#[test]
fn adaptive_solver_logs_its_decisions() {
    let directory = TestDirectory::with_files(&[]);
    directory.run_successfully("new heat");
    let output = directory.run_successfully("solve heat.pde -v");
    assert!(parse_log(&output).iter().any(|[_, target]| target.starts_with("raphson::solver")), "{output:?}");
}

#[test]
fn negated_field_v_is_not_read_as_the_flag() {
    let directory = TestDirectory::with_files(&[("v.pde", "domain x in [0, 1]; field v; v_xx = 0; v = x on boundary")]);
    let output = directory.run_successfully("solve v.pde --at mid.csv --also -v");
    assert_table(&output.stdout, "x,v,(-v)", &[&[0.5, 0.5, -0.5]]);
    assert!(parse_log(&output).is_empty(), "{output:?}");
}
