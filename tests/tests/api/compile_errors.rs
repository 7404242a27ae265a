//! The wording and spans of the macros' errors: each `tests/ui/NAME.rs` must fail with the text of `NAME.stderr`.
//!
//! This runs `rustc` on the libraries that Cargo has already built, so no dependency is compiled a second time. After
//! an intended change, run the test with `UPDATE_EXPECTED=1`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The newest build of this workspace's `raphson`. Builds with other features expand the macros identically.
fn find_library(dependency_directory: &Path) -> PathBuf {
    let mut libraries = Vec::new();
    for entry in fs::read_dir(dependency_directory).unwrap() {
        let path = entry.unwrap().path();
        let file_name = path.file_name().unwrap().to_string_lossy();
        let Some(hash) = file_name.strip_prefix("libraphson-").and_then(|rest| rest.strip_suffix(".rlib")) else {
            continue;
        };
        // Only a workspace member's sources have relative paths. A git or packaged copy may be of another commit.
        let sources = fs::read_to_string(dependency_directory.join(format!("raphson-{hash}.d"))).unwrap_or_default();
        if sources.replace('\\', "/").contains(" runtime/src/lib.rs") {
            libraries.push(path);
        }
    }
    let newest = libraries.into_iter().max_by_key(|path| path.metadata().unwrap().modified().unwrap());
    newest.expect("the library is built beside the test")
}

fn compile_and_capture_errors(source_path: &Path) -> String {
    let test_executable = std::env::current_exe().unwrap();
    let dependency_directory = test_executable.parent().unwrap();
    let output_directory = tempfile::tempdir().unwrap();
    let rustc = std::env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    let output = Command::new(rustc)
        .arg(source_path)
        .args(["--edition=2024", "--emit=metadata", "--color=never", "--diagnostic-width=200", "-Adead_code"])
        .arg(format!("--out-dir={}", output_directory.path().display()))
        .arg(format!("-Ldependency={}", dependency_directory.display()))
        .arg(format!("--extern=raphson={}", find_library(dependency_directory).display()))
        .output()
        .unwrap();
    assert!(!output.status.success(), "`{}` compiles", source_path.display());
    let stderr = String::from_utf8(output.stderr).unwrap();
    let diagnostics = stderr.split("error: aborting due to").next().unwrap();
    format!("{}\n", diagnostics.trim_end())
}

#[test]
fn errors_point_at_the_users_tokens() {
    let paths = fs::read_dir("tests/ui").unwrap().map(|entry| entry.unwrap().path());
    let source_paths: Vec<_> =
        paths.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect();
    assert!(!source_paths.is_empty());
    for source_path in source_paths {
        let actual = compile_and_capture_errors(&source_path);
        let expected_path = source_path.with_extension("stderr");
        if std::env::var_os("UPDATE_EXPECTED").is_some() {
            fs::write(&expected_path, &actual).unwrap();
        }
        let expected = fs::read_to_string(&expected_path).unwrap();
        assert!(actual == expected, "expected, from `{}`:\n{expected}\nactual:\n{actual}", expected_path.display());
    }
}
