//! The modules of `runtime/src` import only from lower layers, in the order of the table in `docs/code-map.md`.

mod checker;

use std::collections::BTreeMap;
use std::path::Path;

use checker::{Layers, find_violations};

#[test]
fn runtime_follows_the_layers_in_the_code_map() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let layers = Layers::parse(&std::fs::read_to_string(workspace.join("docs/code-map.md")).unwrap());
    let violations =
        find_violations(&layers, &|path| std::fs::read_to_string(workspace.join("runtime/src").join(path)).ok());
    assert!(violations.is_empty(), "in runtime/src:\n{}", violations.join("\n"));
}

const EXAMPLE_PAGE: &str = "# Code map

| `dsl` | Another table. |

## Layers of the runtime

| modules | hold |
|---|---|
| `error`, `fs`, `backend` | No `solver`. |
| `mesh`, `nn` | |
| `solver` | |
| `train` | |

## Checks

| `cli` | Another table. |
";

/// The violations in a crate that follows [`EXAMPLE_PAGE`], once `file` has the contents `source`.
fn check_example(file: &str, source: &str) -> Vec<String> {
    let mut files = BTreeMap::from([
        (
            "lib.rs",
            "mod error; mod fs; mod backend; mod mesh; mod nn; mod solver; mod train; pub use solver::Solution;",
        ),
        ("mesh/mod.rs", "mod cell; #[cfg(test)] mod tests;"),
        ("mesh/tests.rs", "mod nested;"),
        ("train/mod.rs", "mod hyper; mod pinet;"),
    ]);
    files.insert(file, source);
    let read_file = |path: &str| {
        let is_missing = path.ends_with("missing.rs") || path.ends_with("/mod.rs");
        files.get(path).copied().or((!is_missing).then_some("")).map(str::to_owned)
    };
    find_violations(&Layers::parse(EXAMPLE_PAGE), &read_file)
}

#[test]
fn checker_accepts_valid_sources() {
    let cases = [
        ("solver.rs", "use crate::{mesh::{self, Cell}, nn::*}; fn f() { crate::fs::read(crate::solver::X) }"),
        ("mesh/cell.rs", "use super::Tree; use super::super::fs::File; pub(crate) struct A; pub(super) struct B;"),
        ("mesh/cell.rs", "pub(in crate::mesh) fn f(&self) { self.g(); self::h() }"),
        ("fs.rs", "use crate::error::Result;"),
        ("error.rs", "use crate::solver::Solution;"),
        ("fs.rs", "/// [`Solution`](crate::Solution)\nconst A: &str = \"crate::solver\"; // crate::train"),
        ("fs.rs", "#[cfg(test)] #[allow(unused)] mod tests { use super::*; use crate::solver::Solution; }"),
        ("fs.rs", "#[cfg(all(test, unix))] pub(crate) mod tests { use crate::solver::Solution; }"),
        ("mesh/tests/nested.rs", "use crate::solver::Solution;"),
        ("backend.rs", "#[cfg(feature = \"cuda\")] fn f() { device.is_cuda() }"),
        ("fs.rs", "#[cfg(feature = \"mpi\")] fn f() {}"),
        ("train/pinet.rs", "use super::dataset::Dataset; use crate::train::pinet::X;"),
        ("train/mod.rs", "use self::hyper::A; use crate::train::pinet::B;"),
    ];
    for (file, source) in cases {
        assert_eq!(check_example(file, source), [""; 0], "{source}");
    }
}

#[test]
fn checker_reports_each_kind_of_violation() {
    const ORDER: &str = "is not in a lower layer";
    const ROOT: &str = "goes through the crate root";
    const DEVICE: &str = "belongs in `backend`";
    const TRAINERS: &str = "must not import each other";
    let cases = [
        ("mesh/cell.rs", "use crate::solver::Solution;", ORDER),
        ("mesh/cell.rs", "use crate::nn::Network;", ORDER),
        ("mesh/cell.rs", "use crate::{fs::{A, B}, solver::{Solution as S}};", ORDER),
        ("mesh/cell.rs", "use super::super::solver;", ORDER),
        ("mesh/cell.rs", "use self::super::{super::solver::*};", ORDER),
        ("mesh/mod.rs", "fn f() -> Vec<super::solver::Solution> {}", ORDER),
        ("fs.rs", "mod inner { use super::super::mesh::Cell; }", ORDER),
        ("fs.rs", "fn f() { g(X { field: crate::mesh::new::<f64>() }) }", ORDER),
        ("fs.rs", "fn f() { println!(\"{}\", crate::mesh::SIZE) }", ORDER),
        ("fs.rs", "macro_rules! m { () => { $crate::mesh::SIZE } }", ORDER),
        ("fs.rs", "#[cfg(test)] mod tests {} mod other { use crate::mesh::Cell; }", ORDER),
        ("fs.rs", "#[cfg(test)] use std::io; mod other { use crate::mesh::Cell; }", ORDER),
        ("fs.rs", "#[cfg(not(test))] mod other { use crate::mesh::Cell; }", ORDER),
        ("error.rs", "use crate::solver::SolveOptions;", ORDER),
        ("fs.rs", "use crate::solver::Solution;", ORDER),
        ("solver.rs", "use crate::Error;", ROOT),
        ("solver.rs", "use super::*;", ROOT),
        ("solver.rs", "use crate as root;", ROOT),
        ("solver.rs", "use crate::{self as root};", ROOT),
        ("mesh/tests.rs", "use crate::Solution;", ROOT),
        ("mesh/tests.rs", "fn f() { ::raphson::solver::solve() }", ROOT),
        ("nn.rs", "#[cfg(feature = \"cuda\")] fn f() {}", DEVICE),
        ("nn.rs", "fn f() -> bool { cfg!(all(unix, not(feature = \"cuda\"))) }", DEVICE),
        ("nn.rs", "fn f() -> bool { device.is_cuda() }", DEVICE),
        ("mesh/tests.rs", "fn f() -> bool { Device::is_cpu(device) }", DEVICE),
        ("train/pinet.rs", "use super::hyper::Trainer;", TRAINERS),
        ("train/hyper.rs", "#[cfg(test)] mod tests { use crate::train::{pinet::Trainer}; }", TRAINERS),
        ("fs.rs", "mod missing;", "has no file"),
        (
            "lib.rs",
            "mod error; mod fs; mod backend; mod mesh; mod nn; mod solver; mod train; mod plot;",
            "`plot` is missing",
        ),
        ("lib.rs", "mod error; mod fs; mod backend; mod mesh; mod solver; mod train;", "`nn` is in the table"),
    ];
    for (file, source, expected) in cases {
        let violations = check_example(file, source);
        assert!(matches!(&violations[..], [violation] if violation.contains(expected)), "{source}: {violations:?}");
    }
}
