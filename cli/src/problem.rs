//! The commands that solve nothing: `new`, `check`, `explain` and `compile`.

use std::path::Path;

use raphson::{AtomicFile, Error, Linearisation, Notation, Problem, Result};
use serde_json::json;

use crate::arguments::{AliasArguments, Language};
use crate::console::{self, Report};
use crate::inputs::{InputFiles, append_suffix};

pub fn write_starter(name: &Path) -> Result<Report> {
    let has_extension = name.extension().is_some_and(|extension| extension == "pde");
    let path = if has_extension { name.to_owned() } else { append_suffix(name, ".pde") };
    if path.symlink_metadata().is_ok() {
        return Err(Error::Input(format!("`{}` is already there; pick another name", path.display())));
    }
    AtomicFile::new(&path)?.write(|writer| writer.write_all(include_bytes!("starter.pde")))?;
    console::print_message(&format!("wrote {0}; now try `raphson solve {0} --plot u.png`", path.display()));
    Ok(Report::from_json(json!({ "output": path.to_string_lossy() })))
}

pub fn check(file: &Path, aliases: &AliasArguments) -> Result<Report> {
    let problem = aliases.apply_to(Problem::from_file(file)?)?;
    problem.check_data()?;
    problem.check_aliases()?;
    console::print_message(&format!("{}: no mistakes found", file.display()));
    Ok(Report::from_json(json!({
        "coordinates": problem.coordinates(),
        "fields": problem.fields(),
        "params": problem.params(),
    })))
}

pub fn explain(file: &Path, use_latex: bool, use_picard: bool) -> Result<Report> {
    let notation = if use_latex { Notation::Latex } else { Notation::Text };
    let linearisation = if use_picard { Linearisation::Picard } else { Linearisation::Newton };
    let text = Problem::from_file(file)?.explain(notation, linearisation)?;
    Ok(Report::new(json!({ "text": text }), text))
}

pub fn compile(file: &Path, language: Language, output: Option<&Path>) -> Result<Report> {
    let problem = Problem::from_file(file)?;
    let code = match language {
        Language::Rust => problem.to_rust(),
        Language::Cuda => problem.to_cuda(),
    };
    let Some(path) = output else { return Ok(Report::new(json!({ "code": code }), code)) };
    InputFiles::new(&problem, [file]).check_output(path)?;
    AtomicFile::new(path)?.write(|writer| writer.write_all(code.as_bytes()))?;
    Ok(Report::from_json(json!({ "output": path.to_string_lossy() })))
}
