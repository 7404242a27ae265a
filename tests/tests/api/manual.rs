//! The manual's problems are solved, and what it shows of `explain` is true.

use raphson::{Linearisation, Notation, Problem};

const NONLINEARITY: &str = include_str!("../../../docs/nonlinearity.md");

fn extract_code_blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(language)).collect()
}

#[test]
fn every_problem_in_the_manual_is_solved() {
    let pages = [include_str!("../../../README.md"), include_str!("../../../docs/language.md"), NONLINEARITY];
    let problems: Vec<_> = pages.iter().flat_map(|page| extract_code_blocks(page, "pde")).collect();
    assert_eq!(problems.len(), 10);
    for source in problems {
        let outcome = Problem::parse(source).and_then(|problem| raphson::solve(&problem));
        assert!(outcome.is_ok(), "{source}\n{outcome:?}");
    }
}

#[test]
fn documented_explanation_matches_the_output() {
    let problem = Problem::parse(extract_code_blocks(NONLINEARITY, "pde")[0]).unwrap();
    let explanation = problem.explain(Notation::Text, Linearisation::Newton).unwrap();
    for line in extract_code_blocks(NONLINEARITY, "text")[0].lines() {
        assert!(explanation.contains(line), "`{line}` is not in:\n{explanation}");
    }
}
