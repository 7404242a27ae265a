//! Finds the imports that violate the layers. It reads tokens, so it sees paths in macros as it does those in code.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

const HEADING: &str = "## Layers of the runtime";

/// The layer of each top-level module, counted from the lowest.
pub struct Layers(BTreeMap<String, usize>);

impl Layers {
    /// Reads the first table under [`HEADING`]. Each row starts with a cell of backquoted module names.
    pub fn parse(page: &str) -> Self {
        let section =
            page.lines().skip_while(|line| line.trim() != HEADING).skip(1).take_while(|line| !line.starts_with("## "));
        let rows = section.skip_while(|line| !line.starts_with('|')).take_while(|line| line.starts_with('|'));
        let mut layers = BTreeMap::new();
        // The first two rows are the header and its rule.
        for (layer, row) in rows.skip(2).enumerate() {
            let first_cell = row.split('|').nth(1).unwrap_or_default();
            for module in first_cell.split('`').skip(1).step_by(2) {
                assert!(layers.insert(module.to_owned(), layer).is_none(), "the table lists `{module}` twice");
            }
        }
        assert!(!layers.is_empty(), "the code map has no table of modules under `{HEADING}`");
        Self(layers)
    }
}

/// Checks every module that `lib.rs` declares, recursively. `read_file` takes a path relative to the source directory.
pub fn find_violations(layers: &Layers, read_file: &dyn Fn(&str) -> Option<String>) -> Vec<String> {
    let mut checker = Checker { layers, read_file, top_level_modules: BTreeSet::new(), violations: Vec::new() };
    let root = Scope { file: "lib.rs".to_owned(), module_path: Vec::new(), is_test: false };
    checker.check_file(&root, &read_file("lib.rs").expect("the crate has a `lib.rs`"));
    for module in layers.0.keys().filter(|&module| !checker.top_level_modules.contains(module)) {
        checker.violations.push(format!("lib.rs: `{module}` is in the table of layers, but is not a module"));
    }
    checker.violations
}

/// The module whose tokens are being read.
#[derive(Clone)]
struct Scope {
    file: String,
    module_path: Vec<String>,
    /// Whether this module or one that contains it is `#[cfg(test)]`.
    is_test: bool,
}

struct Checker<'a> {
    layers: &'a Layers,
    read_file: &'a dyn Fn(&str) -> Option<String>,
    top_level_modules: BTreeSet<String>,
    violations: Vec<String>,
}

impl Checker<'_> {
    fn report(&mut self, scope: &Scope, message: String) {
        self.violations.push(format!("{}: {message}", scope.file));
    }

    fn check_file(&mut self, scope: &Scope, source: &str) {
        let tokens = source.parse().unwrap_or_else(|cause| panic!("cannot tokenize {}: {cause}", scope.file));
        self.check_tokens(scope, tokens);
    }

    fn check_tokens(&mut self, scope: &Scope, stream: TokenStream) {
        let tokens: Vec<_> = stream.into_iter().collect();
        // Whether the current item has `#[cfg(test)]`.
        let mut is_test_item = false;
        let mut remaining = tokens.as_slice();
        while let [token, rest @ ..] = remaining {
            self.check_device_dependence(scope, remaining);
            remaining = match (token, rest) {
                (TokenTree::Ident(keyword), [TokenTree::Ident(name), body, rest @ ..]) if keyword == "mod" => {
                    self.check_module(scope, name.to_string(), body, std::mem::take(&mut is_test_item));
                    rest
                }
                _ if starts_crate_path(remaining) => {
                    let mut paths = Vec::new();
                    let rest = expand_path(remaining, Vec::new(), &mut paths);
                    for path in paths {
                        self.check_path(scope, &path);
                    }
                    rest
                }
                (TokenTree::Group(group), _) => {
                    match group.delimiter() {
                        Delimiter::Bracket => is_test_item |= is_cfg_test(&group.stream()),
                        Delimiter::Brace => is_test_item = false,
                        _ => {}
                    }
                    self.check_tokens(scope, group.stream());
                    rest
                }
                _ => {
                    is_test_item &= !is_punctuation(token, ';');
                    rest
                }
            };
        }
    }

    /// `body` is the module's braces, or the semicolon of a module that has its own file.
    fn check_module(&mut self, parent: &Scope, name: String, body: &TokenTree, is_test: bool) {
        if parent.module_path.is_empty() {
            self.top_level_modules.insert(name.clone());
            if !is_test && !self.layers.0.contains_key(&name) {
                self.report(parent, format!("`{name}` is missing from the table of layers"));
            }
        }
        let mut scope = parent.clone();
        scope.module_path.push(name);
        scope.is_test |= is_test;
        if let TokenTree::Group(braces) = body {
            return self.check_tokens(&scope, braces.stream());
        }
        let stem = scope.module_path.join("/");
        for file in [format!("{stem}/mod.rs"), format!("{stem}.rs")] {
            if let Some(source) = (self.read_file)(&file) {
                return self.check_file(&Scope { file, ..scope }, &source);
            }
        }
        self.report(parent, format!("the module `{stem}` has no file at its default path"));
    }

    fn check_device_dependence(&mut self, scope: &Scope, tokens: &[TokenTree]) {
        let found = match tokens {
            [TokenTree::Ident(name), ..] if name == "is_cuda" || name == "is_cpu" => name.to_string(),
            [TokenTree::Ident(key), _, TokenTree::Literal(value), ..]
                if key == "feature" && value.to_string() == "\"cuda\"" =>
            {
                format!("{key} = {value}")
            }
            _ => return,
        };
        if scope.module_path.first().is_none_or(|module| module != "backend") {
            self.report(scope, format!("`{found}` belongs in `backend`"));
        }
    }

    fn check_path(&mut self, scope: &Scope, path: &[String]) {
        let importer: Vec<_> = scope.module_path.iter().map(String::as_str).collect();
        let target = resolve_path(&importer, path);
        let problem = match (importer.as_slice(), target.as_slice()) {
            // The crate root re-exports from every layer.
            ([], _) => return,
            (["train", "pinet", ..], ["train", "hyper", ..]) | (["train", "hyper", ..], ["train", "pinet", ..]) => {
                "joins `train::pinet` and `train::hyper`, which must not import each other"
            }
            ([from, ..], [to, ..]) if from == to => return,
            // The payload of `Error::NotConverged`.
            (["error", ..], ["solver", "Solution", ..]) | (_, ["error", ..]) => return,
            ([from, ..], [to, ..]) if self.layers.0.contains_key(*to) => {
                if scope.is_test || self.layers.0.get(*from).is_none_or(|&layer| self.layers.0[*to] < layer) {
                    return;
                }
                "is not in a lower layer"
            }
            _ => "goes through the crate root, or names a module that is not in the table of layers",
        };
        self.report(scope, format!("`{}` {problem}", path.join("::")));
    }
}

fn is_punctuation(token: &TokenTree, character: char) -> bool {
    matches!(token, TokenTree::Punct(punctuation) if punctuation.as_char() == character)
}

fn strip_path_separator(tokens: &[TokenTree]) -> Option<&[TokenTree]> {
    match tokens {
        [first, second, rest @ ..] if is_punctuation(first, ':') && is_punctuation(second, ':') => Some(rest),
        _ => None,
    }
}

fn is_cfg_test(attribute: &TokenStream) -> bool {
    let text = attribute.to_string().replace(' ', "");
    text == "cfg(test)" || text.starts_with("cfg(all(test,")
}

/// Whether `tokens` start with a path into this crate. Under test, the crate also has the name `raphson`.
fn starts_crate_path(tokens: &[TokenTree]) -> bool {
    let [TokenTree::Ident(first), rest @ ..] = tokens else { return false };
    let is_renamed = matches!(rest, [TokenTree::Ident(next), ..] if next == "as");
    match first.to_string().as_str() {
        "crate" | "super" => is_renamed || strip_path_separator(rest).is_some(),
        "self" | "raphson" => strip_path_separator(rest).is_some(),
        _ => false,
    }
}

/// Appends to `paths` each leaf of the path or use tree that starts `tokens`, after `prefix`. Returns the other tokens.
fn expand_path<'a>(tokens: &'a [TokenTree], mut prefix: Vec<String>, paths: &mut Vec<Vec<String>>) -> &'a [TokenTree] {
    let mut remaining = tokens;
    match tokens {
        [TokenTree::Group(braces), rest @ ..] if braces.delimiter() == Delimiter::Brace => {
            let contents: Vec<_> = braces.stream().into_iter().collect();
            for subtree in contents.split(|token| is_punctuation(token, ',')).filter(|subtree| !subtree.is_empty()) {
                expand_path(subtree, prefix.clone(), paths);
            }
            return rest;
        }
        [TokenTree::Ident(segment), rest @ ..] => {
            prefix.push(segment.to_string());
            match strip_path_separator(rest) {
                Some(rest) => return expand_path(rest, prefix, paths),
                None => remaining = rest,
            }
        }
        // A glob or a turbofish.
        _ => {}
    }
    paths.push(prefix);
    remaining
}

/// The segments of `path` from the crate root, where `path` appears in the module `importer`.
fn resolve_path<'a>(importer: &[&'a str], path: &'a [String]) -> Vec<&'a str> {
    let mut resolved = importer.to_vec();
    for segment in path {
        match segment.as_str() {
            "crate" => resolved.clear(),
            "raphson" => return Vec::new(),
            "super" => resolved.truncate(resolved.len().saturating_sub(1)),
            "self" => {}
            name => resolved.push(name),
        }
    }
    resolved
}
